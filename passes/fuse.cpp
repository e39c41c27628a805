// Rewrites each group that fusion_groups.h has planned as one kernel.
#include "mlir/IR/IRMapping.h"
#include "passes/fusion_groups.h"
#include "passes/kernel_copier.h"
#include "passes/layout_analysis.h"
#include "passes/memory_flow.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_FUSE
#include "passes/passes.h.inc"

namespace {

/// Rows shorter than this waste vector lanes, which costs more than the divisions that they would save.
constexpr int64_t kShortestRow = 16;

/// A member's own row and column, at row d0 and column d1 of `space`.
Exprs memberPosition(ExprRange own, bool perRow, ExprRange space) {
  Expr row = space[0] == 1 ? 0 : Expr::dim(0);
  Expr column = space[1] == 1 ? 0 : Expr::dim(1);
  if (own == space) return {row, column};
  return {0, perRow ? row : row * space[1] + column};
}

/// Cuts a flat space into the longest rows along which no address needs a division.
Exprs chooseRows(const FusionGroup& group) {
  Expr count = group.space[1];
  Exprs lengths{count};
  SmallVector<Operation*> indexed;
  for (const FusionMember& member : group.members) {
    for (Operation& op : *cast<KernelOp>(member.op).getBody()) {
      if (indexExprs(&op).empty() || isa<PhiloxOp>(op)) continue;
      indexed.push_back(&op);
      indexExprs(&op)[0].walk([&](const Atom& atom) {
        if (atom.isDivision() && count.exactDiv(atom.rhs) && !llvm::is_contained(lengths, atom.rhs))
          lengths.push_back(atom.rhs);
      });
    }
  }
  llvm::stable_sort(lengths, [](const Expr& a, const Expr& b) { return a.estimate() > b.estimate(); });
  Exprs best = group.space;
  size_t fewest = indexed.size() + 1;
  for (const Expr& length : lengths) {
    if (length != count && length.estimate() < kShortestRow) break;
    Exprs space{count.exactDiv(length).value_or(1), length};
    Exprs position = memberPosition(group.space, false, space);
    size_t divisions =
        llvm::count_if(indexed, [&](Operation* op) { return !moveExprs(op, position, space)[0].strideOf(1); });
    if (divisions < fewest) std::tie(best, fewest) = std::pair(space, divisions);
  }
  return best;
}

class Merger {
 public:
  Merger(const FusionGroup& group, ExprRange space) : group_(group), body_(group.members.back().op->getLoc(), space) {
    for (const FusionMember& member : group.members) members_.insert(member.op);
  }

  void merge(OpBuilder& outer) {
    for (const FusionMember& member : group_.members) add(cast<KernelOp>(member.op), member.perRow);
    KernelOp merged = body_.finish(outer, group_.chunk);
    for (auto [replaced, result] : llvm::zip(replaced_, merged.getOutputs())) replaced.replaceAllUsesWith(result);
    for (const FusionMember& member : llvm::reverse(group_.members)) member.op->erase();
  }

 private:
  void add(KernelOp kernel, bool perRow) {
    Exprs position = memberPosition(kernel.getSpace(), perRow, body_.space());
    IRMapping mapping;
    for (Operation& op : *kernel.getBody()) {
      if (auto load = dyn_cast<LoadOp>(op)) {
        if (Value known = computed_.lookup(outerValue(load.getBuffer()))) {
          mapping.map(load, known);
          continue;
        }
      }
      if (isa<StoreOp, ColumnReduceOp>(op) && !mapOutput(kernel, op, mapping)) continue;
      for (Value operand : op.getOperands()) {
        if (!mapping.contains(operand)) mapping.map(operand, body_.input(outerValue(operand)));
      }
      Operation* clone = body_.builder().clone(op, mapping);
      setIndexExprs(clone, moveExprs(&op, position, body_.space()));
      if (auto store = dyn_cast<StoreOp>(clone); store && perRow) store.setPerRow(true);
      if (op.getNumResults() == 1) mapping.map(op.getResult(0), body_.share(clone->getResult(0)));
    }
  }

  /// Remembers what `writer` stores, and says whether anything outside the group needs it stored.
  bool mapOutput(KernelOp kernel, Operation& writer, IRMapping& mapping) {
    Value value = writer.getOperand(0);
    Value buffer = writer.getOperand(1);
    auto result = cast<OpResult>(outerValue(buffer));
    if (!mapping.contains(value)) mapping.map(value, body_.input(outerValue(value)));
    computed_[result] = mapping.lookup(value);
    if (llvm::all_of(result.getUsers(), [&](Operation* user) { return members_.contains(user); })) return false;
    int64_t tie = kernel.getTies()[result.getResultNumber()];
    mapping.map(buffer, body_.output(result, tie < 0 ? Value() : kernel.getOperand(tie)));
    replaced_.push_back(result);
    return true;
  }

  const FusionGroup& group_;
  KernelBody body_;
  SmallPtrSet<Operation*, 8> members_;
  DenseMap<Value, Value> computed_;
  SmallVector<Value> replaced_;
};

/// The position in a loop's space, at each of the space of `rows`, at which it reads what that computes there. Nothing
/// unless the rows run down the columns of the loop's matrices.
std::optional<Exprs> walkDownColumns(KernelOp loop, KernelOp rows) {
  ExprRange space = rows.getSpace();
  Ranges ranges(space);
  for (LoadOp first : rows.getBody()->getOps<LoadOp>()) {
    Expr width = first.getAddress()[0].strideOf(1).value_or(0);
    if (!width.isConstant() || width.constantPart() <= 1 || !space[0].exactDiv(width)) continue;
    Expr flat = (ranges.div(Expr::dim(0), width) * space[1] + Expr::dim(1)) * width + ranges.mod(Expr::dim(0), width);
    Exprs position{ranges.div(flat, loop.getSpace()[1]), ranges.mod(flat, loop.getSpace()[1])};
    auto readsInPlace = [&](LoadOp load) {
      Value buffer = rows.getOutputBuffer(cast<OpResult>(outerValue(load.getBuffer())).getResultNumber());
      return load.getIndices().empty() && moveExprs(load, position, space)[0] == indexExprs(*buffer.user_begin())[0];
    };
    if (llvm::all_of(loadsFrom(loop, llvm::to_vector_of<Value>(rows.getOutputs())), readsInPlace)) return position;
  }
  return std::nullopt;
}

/// A loop that comes just after a reduction down the columns of its own elements, as the end of a softmax does, takes
/// that order and joins it. Its outputs are then no longer made in the order of memory, so this comes last.
void joinColumnLoops(func::FuncOp function) {
  DenseMap<Value, BlockArgument> destinations = findDestinations(function);
  auto isPlain = [&](KernelOp kernel) {
    return !containsAny<ColumnReduceOp, ContractOp>(kernel) && llvm::none_of(kernel.getOutputs(), [&](Value result) {
      return tiedOperand(result) != nullptr || destinations.contains(result);
    });
  };
  for (KernelOp loop : llvm::to_vector(function.getOps<KernelOp>())) {
    auto rows = dyn_cast_if_present<KernelOp>(loop->getPrevNode());
    if (!rows || product(rows.getSpace()) != product(loop.getSpace()) || !containsAny<RowReduceOp>(rows) ||
        containsAny<RowReduceOp>(loop) || !isPlain(rows) || !isPlain(loop) ||
        !normalizesInOneKernel(rows.getSpace()[0], rows.getSpace()[1]) ||
        llvm::none_of(loop.getOperands(), [&](Value operand) { return operand.getDefiningOp() == rows; })) {
      continue;
    }
    std::optional<Exprs> position = walkDownColumns(loop, rows);
    if (!position) continue;
    KernelCopier copier(loop, rows.getSpace(), *position);
    for (OpResult result : loop->getResults()) copier.copyOutput(result);
    OpBuilder outer(loop);
    KernelOp turned = copier.finish(outer);
    loop.replaceAllUsesWith(turned.getOutputs());
    FusionGroup group{.members = {{.op = rows}, {.op = turned}}};
    Merger(group, rows.getSpace()).merge(outer);
    loop.erase();
  }
}

struct Fuse : impl::FuseBase<Fuse> {
  using FuseBase::FuseBase;

  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    FusionPlanner planner(getOperation(), gpu, explain);
    Operation* terminator = getOperation().front().getTerminator();
    OpBuilder outer(terminator);
    for (FusionGroup* group : planner.plan()) {
      Operation* first = group->members.front().op;
      if (isa<KernelOp>(first) && !hasContraction(cast<KernelOp>(first))) {
        Merger(*group, group->isFlat() && group->space[0] == 1 ? chooseRows(*group) : group->space).merge(outer);
      } else {
        first->moveBefore(terminator);
      }
    }
    if (gpu) joinColumnLoops(getOperation());
  }
};

}  // namespace
}  // namespace bide
