#include "codegen/compilation.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassInstrumentation.h"

using namespace mlir;

namespace bide {

Compilation::Compilation() : handler_(&context, [this](Diagnostic& diagnostic) { record(diagnostic); }) {
  context.loadDialect<BideDialect>();
  context.printOpOnDiagnostic(false);
}

void Compilation::check(LogicalResult result) const {
  if (failed(result)) throw std::runtime_error(errors_);
}

void Compilation::run(ModuleOp module, function_ref<void(OpPassManager&)> addPasses,
                      std::unique_ptr<PassInstrumentation> watcher) {
  PassManager passes(&context);
  passes.enableVerifier(false);
  if (watcher) passes.addInstrumentation(std::move(watcher));
  addPasses(passes.nest<func::FuncOp>());
  check(passes.run(module));
  check(verify(module));
}

void Compilation::record(Diagnostic& diagnostic) {
  llvm::raw_string_ostream stream(errors_);
  if (!errors_.empty()) stream << '\n';
  if (auto line = diagnostic.getLocation()->findInstanceOf<FileLineColLoc>()) {
    stream << line.getFilename().getValue() << ':' << line.getLine() << ": ";
  }
  stream << diagnostic;
}

}  // namespace bide
