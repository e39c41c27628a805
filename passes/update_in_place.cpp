#include "passes/memory_flow.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_UPDATEINPLACE
#include "passes/passes.h.inc"

namespace {

class Placer {
 public:
  explicit Placer(func::FuncOp function) : function_(function), wanted_(findDestinations(function)) {
    for (Operation& op : function.front()) {
      for (Value operand : op.getOperands()) lastUser_[operand] = &op;
    }
    for (BlockArgument argument : function.getArguments()) {
      // Even one that was dropped: another stream may still read it, or it may lie in a CUDA graph's pool.
      residence_[argument] = argument;
      occupant_[argument] = argument;
    }
    for (unsigned i = 0; i < function.getNumResults(); ++i) {
      if (BlockArgument destination = destinationOfResult(i)) writable_.insert(destination);
    }
  }

  /// Gives up the destinations of the small updates before a call, as far as the first update that cannot wait.
  void postponeSmallUpdates() {
    SmallVector<Value> early;
    for (Operation& op : function_.front()) {
      for (Value result : op.getResults()) {
        if (!wanted_.contains(result)) continue;
        if (!isa<KernelOp>(op) || tiedOperand(result) != nullptr || bytesOf(result) > kMaxLateBytes) return;
        early.push_back(result);
      }
      while (isa<CallOp>(op) && !early.empty()) wanted_.erase(early.pop_back_val());
    }
  }

  void run() {
    for (Operation* op : llvm::to_vector(llvm::make_pointer_range(function_.front().without_terminator()))) {
      placeUpdates(op);
      if (auto kernel = dyn_cast<KernelOp>(op)) placeOutputs(kernel);
      for (Value operand : op->getOperands()) {
        if (lastUser_.lookup(operand) == op) dead_.insert(operand);
      }
      for (Value result : op->getResults()) {
        if (result.use_empty()) dead_.insert(result);
      }
    }
    placeResults();
  }

 private:
  BlockArgument destinationOfResult(unsigned i) {
    auto destination = function_.getResultAttrOfType<IntegerAttr>(i, kDestinationAttr);
    return destination ? function_.getArgument(destination.getInt()) : BlockArgument();
  }

  void assign(Value value, BlockArgument destination) {
    residence_[value] = destination;
    occupant_[destination] = value;
  }

  static Value copyBefore(Operation* op, Value source, BlockArgument destination = {}) {
    ImplicitLocOpBuilder builder(op->getLoc(), op);
    if (!destination && source.getDefiningOp<UndefOp>()) return UndefOp::create(builder, source.getType());
    return CopyOp::create(builder, source,
                          destination ? builder.getI64IntegerAttr(destination.getArgNumber()) : IntegerAttr());
  }

  /// An update takes over the memory of its base, or of a copy if the base is needed again.
  void placeUpdates(Operation* op) {
    for (OpResult result : op->getResults()) {
      OpOperand* tied = tiedOperand(result);
      if (tied == nullptr) continue;
      Value base = tied->get();
      BlockArgument destination = residence_.lookup(base);
      auto kernel = dyn_cast<KernelOp>(op);
      // Equal values may have come from different buffers, so a call's other operands cannot share in the update.
      bool readsAlike =
          kernel ? canOverwrite(kernel, base, result.getResultNumber()) : llvm::count(op->getOperands(), base) == 1;
      if (lastUser_.lookup(base) == op && readsAlike && (!destination || writable_.contains(destination))) {
        if (destination) assign(result, destination);
        continue;
      }
      Value copy = copyBefore(op, base);
      if (destination && wanted_.lookup(result) == destination) {
        updateOriginal(result, copy, readsAlike);
        continue;
      }
      if (kernel) return retie(kernel, result, copy);
      tied->set(copy);
      if (lastUser_.lookup(base) == op && !llvm::is_contained(op->getOperands(), base)) dead_.insert(base);
    }
  }

  /// Copying back would store elements that the update leaves alone, so it is the other readers that get the copy.
  void updateOriginal(OpResult result, Value copy, bool readsAlike) {
    Operation* op = result.getOwner();
    OpOperand* tied = tiedOperand(result);
    Value base = tied->get();
    auto kernel = dyn_cast<KernelOp>(op);
    base.replaceUsesWithIf(copy, [&](OpOperand& use) {
      return use.getOwner() == op ? !readsAlike && (kernel || &use != tied) : op->isBeforeInBlock(use.getOwner());
    });
    if (kernel && !readsAlike) retie(kernel, result, base);
    Operation* lastReader = std::exchange(lastUser_[base], op);
    lastUser_[copy] = lastReader;
    assign(result, residence_.lookup(base));
  }

  /// The kernel goes on reading what it did, and updates `updated`.
  static void retie(KernelOp kernel, OpResult result, Value updated) {
    SmallVector<int64_t> ties(kernel.getTies());
    int64_t& tie = ties[result.getResultNumber()];
    BlockArgument base = kernel.getBody()->getArgument(tie);
    tie = kernel.getNumOperands();
    kernel.getBody()->insertArgument(tie, base.getType(), base.getLoc());
    kernel.getInputsMutable().append(updated);
    kernel.setTies(ties);
  }

  /// A new value goes straight to its destination, if what lives there is no longer needed.
  void placeOutputs(KernelOp kernel) {
    // No update is applied before its indices are known to be good.
    if (!kernel.getBody()->getOps<CheckIndexOp>().empty()) return;
    SmallVector<int64_t> destinations(kernel.getNumResults(), -1);
    for (OpResult result : kernel->getResults()) {
      BlockArgument destination = wanted_.lookup(result);
      if (!destination || tiedOperand(result) != nullptr) continue;
      Value occupant = occupant_.lookup(destination);
      bool vacant = !lastUser_.contains(occupant) || dead_.contains(occupant) ||
                    (lastUser_.lookup(occupant) == kernel && canOverwrite(kernel, occupant, result.getResultNumber()));
      if (!vacant || residence_.lookup(occupant) != destination) continue;
      destinations[result.getResultNumber()] = destination.getArgNumber();
      assign(result, destination);
    }
    if (llvm::any_of(destinations, [](int64_t destination) { return destination >= 0; }))
      kernel.setDestinations(destinations);
  }

  /// Each result needs memory of its own. All are moved out of the way before any destination is overwritten.
  void placeResults() {
    Operation* terminator = function_.front().getTerminator();
    DenseSet<Value> taken;
    SmallVector<OpOperand*> misplaced;
    for (OpOperand& result : terminator->getOpOperands()) {
      BlockArgument destination = destinationOfResult(result.getOperandNumber());
      BlockArgument residence = residence_.lookup(result.get());
      if (destination && destination == residence) continue;
      if (destination) misplaced.push_back(&result);
      bool inTheWay =
          destination ? residence && writable_.contains(residence) : residence || !taken.insert(result.get()).second;
      if (inTheWay) result.set(copyBefore(terminator, result.get()));
    }
    for (OpOperand* result : misplaced) {
      result->set(copyBefore(terminator, result->get(), destinationOfResult(result->getOperandNumber())));
    }
  }

  func::FuncOp function_;
  DenseMap<Value, BlockArgument> wanted_;
  DenseMap<Value, Operation*> lastUser_;
  DenseSet<Value> dead_;
  /// The argument whose memory holds a value, and the latest value in each argument's memory.
  DenseMap<Value, BlockArgument> residence_;
  DenseMap<Value, Value> occupant_;
  DenseSet<Value> writable_;
};

struct UpdateInPlace : impl::UpdateInPlaceBase<UpdateInPlace> {
  using UpdateInPlaceBase::UpdateInPlaceBase;

  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    Placer placer(getOperation());
    if (gpu) placer.postponeSmallUpdates();
    placer.run();
  }
};

}  // namespace
}  // namespace bide
