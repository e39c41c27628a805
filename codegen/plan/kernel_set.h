// Gathers the distinct kernels of a graph, and compiles those that no earlier graph had.
#pragma once

#include "codegen/cache/disk_cache.h"
#include "ir/dialect.h"
#include "llvm/ADT/StringMap.h"

namespace bide {

/// Moves what differs between otherwise equal kernels out of the kernel: its destinations, and the constant offsets of
/// its addresses. Returns the offset in bytes that each block argument's pointer must then be given.
llvm::SmallVector<int64_t> normalizeKernel(KernelOp kernel);

/// A name that tells of the ops in it, and depends on all that a normalized kernel's code does.
std::string kernelName(KernelOp kernel, const compiler::Target& target);
std::string joinedName(llvm::ArrayRef<KernelOp> kernels, const compiler::Target& target);

/// Adds the function for a kernel, or for several side by side, to `module`, and fills in the kernel's launch shape.
void emitKernel(llvm::ArrayRef<KernelOp> ops, const compiler::Target& target, mlir::ModuleOp module,
                compiler::Kernel& kernel);
/// Lowers emitted functions to the LLVM dialect.
void lowerKernels(mlir::ModuleOp module, const compiler::Target& target);

class KernelSet {
 public:
  explicit KernelSet(const compiler::Target& target) : target_(target), disk_(target) {}

  /// The kernel, which has code once `load` or `compile` has run. `batch` launches of it can share a grid.
  std::shared_ptr<const compiler::Kernel> add(llvm::ArrayRef<KernelOp> ops, const std::string& name, int batch);
  /// Reads what the disk has, and tells `plan` how many kernels those were. True if none is left to compile.
  bool load(compiler::Plan& plan);
  /// Also compiles the rest.
  void compile(compiler::Plan& plan);

 private:
  void compileOne(llvm::ArrayRef<KernelOp> ops, compiler::Kernel& kernel) const;
  std::string diskKeyOf(const compiler::Kernel& kernel) const;
  void install(std::string code, compiler::Kernel& kernel) const;

  const compiler::Target& target_;
  DiskCache disk_;
  llvm::StringMap<std::shared_ptr<const compiler::Kernel>> known_;
  llvm::SmallVector<std::pair<llvm::SmallVector<KernelOp, 1>, std::shared_ptr<compiler::Kernel>>> missing_;
};

}  // namespace bide
