// A graph's ops, steps, refused fusions and memory, as the JSON that irdump presents.
#pragma once

#include "codegen/compilation.h"
#include "llvm/Support/JSON.h"

namespace bide {

/// Compiles the first graph of `trace` as far as its plan. `withCode` also gives each kernel's IR, and PTX or LLVM IR.
llvm::json::Object reportPlan(Compilation& compilation, mlir::ModuleOp trace, const compiler::Target& target,
                              bool withCode);

/// JSON takes only UTF-8, and a file's name may be any bytes.
inline llvm::json::Value jsonText(llvm::StringRef text) {
  return llvm::json::isUTF8(text) ? text.str() : llvm::json::fixUTF8(text);
}

}  // namespace bide
