// bide-opt: the graph passes, with the steps of code generation as passes too.
#include "codegen/emitters/emit.h"
#include "codegen/lowering/lower.h"
#include "codegen/pipeline.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
namespace {

using compiler::Target;

/// Each instance stands for one step, so that it can be tested by itself.
class StepPass : public PassWrapper<StepPass, OperationPass<ModuleOp>> {
 public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(StepPass)
  using Step = void (*)(ModuleOp);

  StepPass(StringRef flag, StringRef summary, Step step) : flag_(flag), summary_(summary), step_(step) {}
  StringRef getArgument() const override { return flag_; }
  StringRef getDescription() const override { return summary_; }
  void getDependentDialects(DialectRegistry& registry) const override { registerKernelDialects(registry); }
  void runOnOperation() override { step_(getOperation()); }

 private:
  StringRef flag_;
  StringRef summary_;
  Step step_;
};

/// Tests fix the width, so that they do not depend on the host.
constexpr int64_t kAvx2Bytes = 32;

void emitEach(ModuleOp module, function_ref<void(const KernelAnalysis&, compiler::Kernel&)> emit) {
  for (func::FuncOp function : llvm::to_vector(module.getOps<func::FuncOp>())) {
    int number = 0;
    function.walk([&](KernelOp op) {
      compiler::Kernel kernel{.name = (function.getName() + "_" + Twine(number++)).str()};
      emit(KernelAnalysis(op), kernel);
    });
    function.erase();
  }
}

void registerSteps() {
  auto add = [](StringRef flag, StringRef summary, StepPass::Step step) {
    registerPass([=] { return std::make_unique<StepPass>(flag, summary, step); });
  };
  add("bide-emit-gpu", "Replaces graphs by GPU functions for their kernels", [](ModuleOp module) {
    emitEach(module, [&](const KernelAnalysis& analysis, compiler::Kernel& kernel) {
      emitForGpu(analysis, Target(), module, kernel);
    });
  });
  add("bide-emit-cpu", "Replaces graphs by AVX2-wide host functions for their kernels", [](ModuleOp module) {
    emitEach(module, [&](const KernelAnalysis& analysis, compiler::Kernel& kernel) {
      emitForCpu(analysis, kAvx2Bytes, module, kernel);
    });
  });
  add("bide-lower-math-gpu", "Replaces math functions by calls into libdevice", lowerMathForGpu);
  add("bide-lower-math-cpu", "Replaces math functions by host code",
      [](ModuleOp module) { lowerMathForCpu(module, kAvx2Bytes); });
  add("bide-simulate-gpu", "Replaces NVVM ops by calls into the simulator", simulateGpu);
}

void registerPipeline(StringRef flag, StringRef summary, Target::Kind kind) {
  PassPipelineRegistration<>(flag, summary, [kind](OpPassManager& passes) {
    OpPassManager& onFunctions = passes.nest<func::FuncOp>();
    addFunctionalPasses(onFunctions, {.kind = kind});
    addFusionPasses(onFunctions, {.kind = kind});
  });
}

}  // namespace

int compiler::optMain(int argc, char** argv) {
  registerGraphPasses();
  registerSteps();
  registerPipeline("bide-compile-cpu", "All passes from a trace to fused kernels, for a CPU", Target::Kind::Cpu);
  registerPipeline("bide-compile-gpu", "All passes from a trace to fused kernels, for an H100", Target::Kind::Cuda);
  DialectRegistry registry;
  registry.insert<BideDialect, arith::ArithDialect, func::FuncDialect, math::MathDialect>();
  registerKernelDialects(registry);
  return asMainReturnCode(MlirOptMain(argc, argv, "Runs Bide's passes\n", registry));
}

}  // namespace bide
