// Gathers the distinct kernels of a graph, and compiles those that no earlier graph had.
#pragma once

#include "codegen/disk_cache.h"
#include "ir/dialect.h"
#include "llvm/ADT/StringMap.h"

namespace bide {

/// Moves what differs between otherwise equal kernels out of the kernel: its homes, and the constant offsets of its
/// addresses. Returns the offset in bytes that each block argument's pointer must then be given.
llvm::SmallVector<int64_t> normalizeKernel(KernelOp kernel);

/// A name that depends on all that a normalized kernel's code does.
std::string kernelName(KernelOp kernel, const compiler::Target& target);

/// Adds the function for a kernel to `module`, and fills in the kernel's launch shape.
void emitKernel(KernelOp op, const compiler::Target& target, mlir::ModuleOp module, compiler::Kernel& kernel);
/// Lowers emitted functions to the LLVM dialect.
void lowerKernels(mlir::ModuleOp module, const compiler::Target& target);

class KernelSet {
 public:
  explicit KernelSet(const compiler::Target& target) : target_(target) {}

  /// The kernel, which has code once `compile` has run. `batch` is the number of launches that it can take at once.
  std::shared_ptr<const compiler::Kernel> add(KernelOp op, const std::string& name, int batch);
  /// Tells `plan` how many kernels were compiled, and how many read from disk.
  void compile(compiler::Plan& plan);

 private:
  /// False if the disk had the code.
  bool compileOne(KernelOp op, compiler::Kernel& kernel, const DiskCache& disk) const;

  const compiler::Target& target_;
  llvm::StringMap<std::shared_ptr<const compiler::Kernel>> known_;
  llvm::SmallVector<std::pair<KernelOp, std::shared_ptr<compiler::Kernel>>> missing_;
};

}  // namespace bide
