// The entry points of the compiler.
#include "codegen/pipeline.h"

#include "codegen/build_plan.h"
#include "codegen/import_trace.h"
#include "codegen/kernel_set.h"
#include "codegen/llvm_backend.h"
#include "codegen/lower.h"
#include "codegen/plan_cache.h"
#include "llvm/Support/SourceMgr.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "passes/decompose/rule.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {

using compiler::Stage;
using compiler::Target;

void addFunctionalPasses(OpPassManager& passes, const Target& target) {
  passes.addPass(createFunctionalize());
  passes.addPass(createDecompose({.cuda = target.kind == Target::Kind::Cuda,
                                  .residentThreads = int64_t{target.processors} * target.threadsPerProcessor}));
  passes.addPass(createResolveViews());
  passes.addPass(createSimplify());
}

void addFusionPasses(OpPassManager& passes, const Target& target) {
  passes.addPass(createShapeReductions({.processors = target.isGpu() ? target.processors : 0}));
  passes.addPass(createSimplify());
  passes.addPass(createMaterialize());
  passes.addPass(createFormKernels());
  passes.addPass(createFuse({.gpu = target.isGpu()}));
  passes.addPass(createUpdateInPlace());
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

namespace {

/// A context whose errors become exceptions.
class Compilation {
 public:
  Compilation() : handler_(&context, [this](Diagnostic& diagnostic) { record(diagnostic); }) {
    context.loadDialect<BideDialect>();
    context.printOpOnDiagnostic(false);
  }

  void check(LogicalResult result) const {
    if (failed(result)) throw std::runtime_error(errors_);
  }

  void run(ModuleOp module, const Target& target, void (*addPasses)(OpPassManager&, const Target&)) {
    PassManager passes(&context);
    passes.enableVerifier(false);
    addPasses(passes.nest<func::FuncOp>(), target);
    check(passes.run(module));
    check(verify(module));
  }

  MLIRContext context{MLIRContext::Threading::DISABLED};

 private:
  void record(Diagnostic& diagnostic) {
    llvm::raw_string_ostream stream(errors_);
    if (!errors_.empty()) stream << '\n';
    if (auto line = diagnostic.getLocation()->findInstanceOf<FileLineColLoc>()) {
      stream << line.getFilename().getValue() << ':' << line.getLine() << ": ";
    }
    stream << diagnostic;
  }

  std::string errors_;
  ScopedDiagnosticHandler handler_;
};

std::string toText(ModuleOp module, bool withLocations) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  module.print(stream, OpPrintingFlags().useLocalScope().enableDebugInfo(withLocations));
  return text + "\n";
}

/// Gives each kernel the name that it has in a profile.
void nameKernels(ModuleOp module, const Target& target) {
  module.walk([&](KernelOp op) {
    OpBuilder builder(op);
    OwningOpRef<KernelOp> copy = cast<KernelOp>(builder.clone(*op));
    normalizeKernel(*copy);
    op->setAttr("bide.name", builder.getStringAttr(kernelName(*copy, target)));
  });
}

/// MLIR's parser recurses, so nesting is measured before it runs.
void checkNesting(StringRef text, const std::string& name) {
  constexpr int kMostNesting = 256;
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    char c = text[i];
    if (quoted && c == '\\') {
      ++i;
    } else if (c == '"' || quoted) {
      quoted = c != '\n' && quoted != (c == '"');
    } else if (StringRef("([{<").contains(c) && ++depth > kMostNesting) {
      throw std::runtime_error(name + ": nests deeper than " + std::to_string(kMostNesting));
    } else if (StringRef(")]}>").contains(c) && (i == 0 || text[i - 1] != '-' || c != '>')) {
      depth = std::max(0, depth - 1);
    }
  }
}

}  // namespace

compiler::Plan compiler::compile(const Trace& trace, const Target& target) {
  PlanCache cache(trace, target);
  if (std::optional<Plan> stored = cache.read()) return std::move(*stored);
  Compilation compilation;
  OwningOpRef<ModuleOp> module = importTrace(compilation.context, trace);
  compilation.run(*module, target, addFunctionalPasses);
  compilation.run(*module, target, addFusionPasses);
  Plan plan = buildPlan(*module->getOps<func::FuncOp>().begin(), trace, target);
  cache.write(plan);
  return plan;
}

std::string compiler::print(const Trace& trace) {
  Compilation compilation;
  return toText(*importTrace(compilation.context, trace), /*withLocations=*/true);
}

std::string compiler::inspect(const std::string& text, const std::string& name, Stage stage, const Target& target) {
  if (stage == Stage::Ptx && target.kind != Target::Kind::Cuda)
    throw std::runtime_error("PTX needs a GPU target, such as sm_90");
  checkNesting(text, name);
  Compilation compilation;
  OwningOpRef<ModuleOp> module = parseSourceString<ModuleOp>(text, &compilation.context, name);
  compilation.check(success(static_cast<bool>(module)));
  if (module->getOps<func::FuncOp>().empty()) throw std::runtime_error(name + ": holds no graph");
  if (stage == Stage::Trace) return toText(*module, /*withLocations=*/true);
  compilation.run(*module, target, addFunctionalPasses);
  if (stage == Stage::Functional) return toText(*module, false);
  compilation.run(*module, target, addFusionPasses);
  if (stage == Stage::Fused) {
    nameKernels(*module, target);
    return toText(*module, false);
  }
  loadKernelDialects(compilation.context);
  OwningOpRef<ModuleOp> kernels = emitAllKernels(*module, target);
  if (stage == Stage::Kernel) return toText(*kernels, false);
  lowerKernels(*kernels, target);
  return runBackend(*kernels, target, stage == Stage::Llvm ? BackendOutput::LlvmText : BackendOutput::Code);
}

bool compiler::hasRule(const std::string& op) { return decompose::allRules().contains(decompose::ruleName(op)); }

}  // namespace bide
