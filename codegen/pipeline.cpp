#include "codegen/pipeline.h"

#include "codegen/compilation.h"
#include "codegen/import/import_trace.h"
#include "codegen/import/origins.h"
#include "codegen/plan/build_plan.h"
#include "codegen/plan/kernel_set.h"
#include "codegen/plan/plan_cache.h"
#include "passes/decompose/rule.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {

using compiler::Target;

void addFunctionalPasses(OpPassManager& passes, const Target& target) {
  passes.addPass(createFunctionalize());
  passes.addPass(createDecompose({.cuda = target.kind == Target::Kind::Cuda,
                                  .simulated = target.kind == Target::Kind::Simulator,
                                  .residentThreads = int64_t{target.smCount} * target.threadsPerSm}));
  passes.addPass(createResolveViews());
  passes.addPass(createSimplify());
}

void addFusionPasses(OpPassManager& passes, const Target& target, bool explain) {
  bool usesTensorCores = target.isGpu() && target.architecture >= 80 && target.matmuls != Target::Matmuls::None;
  bool always = target.matmuls == Target::Matmuls::All;
  if (usesTensorCores)
    passes.addPass(
        createFuseAttention({.smCount = target.smCount, .architecture = target.architecture, .always = always}));
  passes.addPass(createShapeReductions({.smCount = target.isGpu() ? target.smCount : 0}));
  passes.addPass(createSimplify());
  passes.addPass(createMaterialize());
  passes.addPass(createFormKernels());
  passes.addPass(createFuse({.gpu = target.isGpu(), .explain = explain}));
  SplitTemporariesOptions split{.gpu = target.isGpu()};
  LowerPeakOptions lower{.limit = target.memoryBytes / 6 * 5};
  if (target.kind == Target::Kind::Cpu) split = {.partBytes = 16 << 20, .partRows = 1024};
  // So that small tensors take the paths that large ones take on a real GPU.
  if (target.kind == Target::Kind::Simulator) {
    split.partBytes = lower.largeBytes = 512 << 10;
    split.partRows = 64;
  }
  passes.addPass(createSplitTemporaries(split));
  passes.addPass(createLowerPeak(lower));
  if (usesTensorCores) {
    passes.addPass(createFuseMatmuls({.smCount = target.smCount,
                                      .architecture = target.architecture,
                                      .always = always,
                                      .wgmma = target.hasWgmma()}));
  }
  if (target.isGpu()) {
    passes.addPass(createRepeatNorms());
    passes.addPass(createBinRows());
  }
  passes.addPass(createUpdateInPlace({.gpu = target.isGpu()}));
}

OwningOpRef<ModuleOp> emitAllKernels(ModuleOp graphs, const Target& target) {
  OwningOpRef<ModuleOp> module = ModuleOp::create(graphs.getLoc());
  graphs.walk([&](KernelOp op) {
    normalizeKernel(op);
    compiler::Kernel kernel{.name = kernelName(op, target)};
    if (module->lookupSymbol(kernel.name) == nullptr) emitKernel(op, target, *module, kernel);
  });
  return module;
}

compiler::Plan compiler::compile(const Trace& trace, const Target& target) {
  PlanCache cache(trace, target);
  if (std::optional<Plan> stored = cache.read()) return std::move(*stored);
  Compilation compilation;
  OwningOpRef<ModuleOp> module = importTrace(compilation.context, trace);
  markOrigins(*module);
  compilation.run(*module, [&](OpPassManager& passes) { addFunctionalPasses(passes, target); });
  compilation.run(*module, [&](OpPassManager& passes) { addFusionPasses(passes, target); });
  KernelSet kernels(target);
  Plan plan =
      buildPlan(*module->getOps<func::FuncOp>().begin(), trace, target, std::bind_front(&KernelSet::add, &kernels));
  kernels.compile(plan);
  cache.write(plan);
  return plan;
}

bool compiler::hasRule(const std::string& op) {
  StringRef name = decompose::ruleName(op);
  return decompose::allRules().contains(name) || decompose::complexRules().contains(name);
}

}  // namespace bide
