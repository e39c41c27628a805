// The function that a GPU emitter fills: its parameters, its launch shape and its shared memory.
#pragma once

#include "codegen/emitters/kernel_analysis.h"
#include "codegen/emitters/vector_builder.h"
#include "codegen/interface.h"

namespace bide {

inline constexpr int64_t kWarpSize = 32;
inline constexpr unsigned kSharedMemory = 3;
/// On a module whose code runs on sm_90 and on no later architecture.
inline constexpr llvm::StringLiteral kSm90OnlyAttr = "bide.sm_90a";

class GpuFunction {
 public:
  struct Shape {
    Expr blocks;
    int64_t threads;
    int64_t lanes;
    /// The blocks that must fit on a processor at once, which limits a thread's registers; or 0.
    int residentBlocks = 0;
    int64_t sharedBytes = 0;
    std::vector<compiler::TensorMap> tensorMaps{};
  };

  /// Reads the name and the batch from `kernel`, and fills in the rest. Its words are those of all `members`.
  GpuFunction(llvm::ArrayRef<KernelAnalysis> members, const Shape& shape, mlir::ModuleOp module,
              compiler::Kernel& kernel);
  void finish(const compiler::Target& target);

  VectorBuilder& lanes() { return lanes_; }
  mlir::Value words() const { return words_; }
  /// The descriptor of a tensor map.
  mlir::Value tensorMap(int number);
  /// An address in the block's dynamic shared memory.
  mlir::Value shared(const Expr& bytes);

  Expr block;
  Expr thread;

 private:
  compiler::Kernel& kernel_;
  int64_t blocks_;
  mlir::ImplicitLocOpBuilder builder_;
  VectorBuilder lanes_;
  mlir::LLVM::LLVMFuncOp function_;
  mlir::Value words_;
  mlir::Value shared_;
};

/// The word of one thread of the warp.
mlir::Value wordOfThread(VectorBuilder& lanes, mlir::Value word, const Expr& inWarp);
/// Combines the values of the threads whose numbers differ in the bits from `first` up to `end`.
mlir::Value butterfly(VectorBuilder& lanes, ReduceKind kind, mlir::Value value, int64_t first, int64_t end);
/// `index` limited to [0, end), and whether it was in there.
std::pair<Expr, mlir::Value> clamp(VectorBuilder& lanes, const Expr& index, const Expr& end);

}  // namespace bide
