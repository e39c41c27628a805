// From the LLVM dialect to PTX or host object code.
#pragma once

#include <stdexcept>

#include "codegen/interface.h"
#include "llvm/Support/Error.h"
#include "mlir/IR/BuiltinOps.h"

namespace bide {

enum class BackendOutput : uint8_t { LlvmText, Code };

/// Optimized LLVM IR as text, or the target's code: PTX, or an object file. Safe to call from several threads.
std::string runBackend(mlir::ModuleOp module, const compiler::Target& target, BackendOutput output);
void initializeTargets();
/// The width of the host's vector registers.
int64_t hostVectorBytes();

template <typename T>
T unwrap(llvm::Expected<T> expected) {
  if (!expected) throw std::runtime_error(llvm::toString(expected.takeError()));
  return std::move(*expected);
}

}  // namespace bide
