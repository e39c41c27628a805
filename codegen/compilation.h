// An MLIR context whose errors become exceptions.
#pragma once

#include "codegen/interface.h"
#include "ir/dialect.h"
#include "mlir/Pass/PassManager.h"

namespace bide {

class Compilation {
 public:
  Compilation();

  void check(mlir::LogicalResult result) const;
  /// Runs passes on functions, and verifies the outcome.
  void run(mlir::ModuleOp module, llvm::function_ref<void(mlir::OpPassManager&)> addPasses,
           std::unique_ptr<mlir::PassInstrumentation> watcher = nullptr);
  const std::string& errors() const { return errors_; }

  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};

 private:
  void record(mlir::Diagnostic& diagnostic);

  std::string errors_;
  mlir::ScopedDiagnosticHandler handler_;
};

}  // namespace bide
