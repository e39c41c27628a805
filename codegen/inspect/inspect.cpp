#include "codegen/inspect.h"

#include "codegen/backend/llvm_backend.h"
#include "codegen/import/import_trace.h"
#include "codegen/import/origins.h"
#include "codegen/inspect/plan_report.h"
#include "codegen/inspect/saved_graph.h"
#include "codegen/lowering/lower.h"
#include "codegen/pipeline.h"
#include "codegen/plan/kernel_set.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/CrashRecoveryContext.h"
#include "llvm/Support/FormatVariadic.h"
#include "mlir/IR/AsmState.h"
#include "mlir/Pass/PassInstrumentation.h"

using namespace mlir;
namespace json = llvm::json;

namespace bide {
namespace {

using compiler::Target;

/// Gives each kernel the name that it has in a profile.
void nameKernels(ModuleOp module, const Target& target) {
  module.walk([&](KernelOp op) {
    OpBuilder builder(op);
    OwningOpRef<KernelOp> copy = cast<KernelOp>(builder.clone(*op));
    normalizeKernel(*copy);
    op->setAttr("bide.name", builder.getStringAttr(kernelName(*copy, target)));
  });
}

/// Keeps the graph from before and after one run of a pass. An op's address tells whether it has survived.
class PassWatcher final : public PassInstrumentation {
 public:
  PassWatcher(StringRef view, json::Array& snapshots) : snapshots_(snapshots) {
    auto [pass, run] = view.split(':');
    flag_ = ("bide-" + pass).str();
    if (run.getAsInteger(10, runsLeft_)) runsLeft_ = run.empty() ? 1 : 0;
  }

  void runBeforePass(Pass* pass, Operation* op) override {
    if (pass->getArgument() == flag_ && --runsLeft_ == 0) snapshot(op);
  }
  void runAfterPass(Pass* pass, Operation* op) override {
    if (snapshots_.size() == 1 && pass->getArgument() == flag_) snapshot(op);
  }

 private:
  void snapshot(Operation* function) {
    AsmState state(function, OpPrintingFlags().useLocalScope());
    json::Array ops;
    for (Operation& op : function->getRegion(0).getOps()) {
      std::string text;
      llvm::raw_string_ostream stream(text);
      op.print(stream, state);
      ops.push_back(json::Array{reinterpret_cast<int64_t>(&op), text});
    }
    snapshots_.push_back(std::move(ops));
  }

  json::Array& snapshots_;
  std::string flag_;
  int runsLeft_ = 0;
};

std::string showPass(Compilation& compilation, ModuleOp module, const std::string& view, const Target& target) {
  json::Array snapshots;
  auto addPasses = [&](OpPassManager& passes) {
    addFunctionalPasses(passes, target);
    addFusionPasses(passes, target);
  };
  compilation.run(module, addPasses, std::make_unique<PassWatcher>(view, snapshots));
  if (snapshots.empty()) throw std::runtime_error("there is no stage or pass '" + view + "'");
  return llvm::formatv("{0}", json::Value(std::move(snapshots)));
}

std::string show(Compilation& compilation, ModuleOp module, const std::string& view, const Target& target) {
  if (view == "trace") return writeSavedGraph(module);
  if (view == "plan" || view == "plan+code")
    return llvm::formatv("{0}", json::Value(reportPlan(compilation, module, target, view != "plan")));
  if (!llvm::is_contained({"functional", "fused", "kernel", "llvm", "ptx"}, view))
    return showPass(compilation, module, view, target);
  markOrigins(module);
  compilation.run(module, [&](OpPassManager& passes) { addFunctionalPasses(passes, target); });
  if (view == "functional") return toText(module);
  compilation.run(module, [&](OpPassManager& passes) { addFusionPasses(passes, target); });
  if (view == "fused") {
    nameKernels(module, target);
    return toText(module);
  }
  loadKernelDialects(compilation.context);
  OwningOpRef<ModuleOp> kernels = emitAllKernels(module, target);
  if (view == "kernel") return toText(*kernels);
  lowerKernels(*kernels, target);
  return runBackend(*kernels, target, view == "llvm" ? BackendOutput::LlvmText : BackendOutput::Code);
}

/// The passes trust a trace to hold only what eager has accepted, which a damaged file need not.
std::string showSafely(StringRef text, const std::string& name, const std::string& view, const Target& target) {
  llvm::CrashRecoveryContext::Enable();
  llvm::scope_exit disable(llvm::CrashRecoveryContext::Disable);
  auto compilation = std::make_unique<Compilation>();
  std::string result;
  std::exception_ptr error;
  bool survived = llvm::CrashRecoveryContext().RunSafely([&] {
    try {
      result = show(*compilation, *readSavedGraph(*compilation, text, name), view, target);
    } catch (const std::exception&) {
      error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
  if (survived) return result;
  // Its state is unknown, so it is not destroyed.
  std::string cause = compilation.release()->errors();
  throw std::runtime_error(cause.empty() ? name + ": the graph is damaged: its ops do not fit together" : cause);
}

}  // namespace

std::string compiler::print(const Trace& trace, const std::string& ending) {
  Compilation compilation;
  OwningOpRef<ModuleOp> module = importTrace(compilation.context, trace);
  if (!ending.empty()) (*module)->setAttr(kEndingAttr, StringAttr::get(&compilation.context, ending));
  return writeSavedGraph(*module);
}

Target compiler::parseTarget(const std::string& name) {
  constexpr int kOldest = 80;
  constexpr int kNewest = 121;
  if (name == "cpu") return {};
  Target target{.kind = Target::Kind::Cuda};
  StringRef digits = name;
  std::string unknown = "unknown target '" + name + "'";
  if (!digits.consume_front("sm_") || digits.getAsInteger(10, target.architecture)) throw std::runtime_error(unknown);
  if (target.architecture < kOldest || target.architecture > kNewest)
    throw std::runtime_error(
        llvm::formatv("{0}: Bide generates code for sm_{1} to sm_{2}", unknown, kOldest, kNewest).str());
  return target;
}

std::string compiler::inspect(const std::string& savedGraph, const std::string& name, const std::string& view,
                              const Target& target) {
  if (view == "ptx" && target.kind != Target::Kind::Cuda)
    throw std::runtime_error("PTX needs a GPU target, such as sm_90");
  try {
    return showSafely(savedGraph, name, view, target);
  } catch (const std::runtime_error& error) {
    if (StringRef(error.what()).starts_with(name + ":")) throw;
    // The error is at a line of the program that was recorded. Without those, it is at a line of the file.
    showSafely(withoutLocations(savedGraph), name, view, target);
    throw;
  }
}

}  // namespace bide
