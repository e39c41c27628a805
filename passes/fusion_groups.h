// Decides which kernels merge.
//
// A group has a place in the program order. Two groups merge by hoisting the later to the earlier, or by sinking the
// earlier, and the few kernels that wait for it, to the later. So no search for cycles goes far.
#pragma once

#include <deque>

#include "ir/dialect.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

namespace bide {

struct FusionMember {
  mlir::Operation* op;
  /// Runs once for each row of the group, and not for each element.
  bool perRow = false;
};

struct FusionGroup {
  /// A load, where each run of `repeat` positions of its kernel reads the next element; or any other pattern.
  struct Read {
    mlir::Value source;
    std::optional<Expr> repeat;
    bool perRow = false;
  };

  llvm::SmallVector<FusionMember, 2> members;
  /// [1, elements] until a reduction gives the group rows.
  Exprs space;
  int64_t chunk = 0;
  int rowReductions = 0;
  int columnReductions = 0;
  /// Calls and scatters stand alone.
  bool closed = false;
  /// A GPU's loop shares the weights between neighbouring rows, which the threads of a reduction cannot.
  bool weighsWindow = false;
  size_t operations = 0;
  llvm::SmallVector<Read> reads;
  llvm::SetVector<mlir::Value> operands;

  /// Compared in order. A group that is moved to just behind another has that one's place and a further number.
  llvm::SmallVector<int64_t, 2> programOrder;
  llvm::SetVector<FusionGroup*> before;
  llvm::SetVector<FusionGroup*> after;

  bool isFlat() const { return rowReductions == 0 && columnReductions == 0; }
};

class FusionPlanner {
 public:
  FusionPlanner(mlir::func::FuncOp function, bool gpu, bool explain);
  /// The groups, in the order in which they are to run.
  llvm::SmallVector<FusionGroup*> plan();

 private:
  /// How two groups would fit together, or why they do not.
  struct Fit {
    llvm::StringRef refusal;
    bool firstPerRow = false;
    bool secondPerRow = false;
  };

  void findLateUpdates();
  FusionGroup& addGroup(mlir::Operation* op);
  llvm::SmallVector<FusionGroup*> candidates(const FusionGroup& group) const;
  Fit fitSpaces(const FusionGroup& first, const FusionGroup& second) const;
  Fit fit(const FusionGroup& first, const FusionGroup& second) const;
  /// The kernels between the two that depend on `first`, in order; nothing if they cannot move behind `second`.
  static std::optional<llvm::SmallVector<FusionGroup*>> followers(FusionGroup& first, const FusionGroup& second);
  /// A step is launched while later ones are still being recorded, but only once all its arguments and sizes are known.
  bool wouldStallLaunches(const FusionGroup& first, const FusionGroup& second) const;
  FusionGroup* tryMerge(FusionGroup* first, FusionGroup* second);
  void absorb(FusionGroup& first, FusionGroup& second, const Fit& fit);

  mlir::func::FuncOp function_;
  bool gpu_;
  bool explain_;
  int64_t moves_ = 0;
  std::deque<FusionGroup> groups_;
  /// By the first number of a place.
  llvm::SmallVector<int> callsUpTo_{0};
  llvm::DenseMap<mlir::Value, int64_t> firstUses_;
  llvm::DenseMap<mlir::Operation*, FusionGroup*> groupOf_;
  llvm::DenseMap<mlir::Value, llvm::SmallVector<mlir::Operation*>> readers_;
  llvm::DenseMap<mlir::Value, mlir::BlockArgument> destinations_;
  /// Small updates of arguments, such as running statistics. They go last, since a launch that overwrites an input
  /// cannot be made before the whole graph is known.
  llvm::SetVector<mlir::Operation*> late_;
  /// The outputs that are stored once for each row of their group.
  llvm::DenseSet<mlir::Value> perRowOutputs_;
};

}  // namespace bide
