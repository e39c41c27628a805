#include "passes/held_memory.h"
#include "passes/kernel_copier.h"
#include "passes/memory_flow.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_LOWERPEAK
#include "passes/passes.h.inc"

namespace {

/// Each round lowers one peak, and takes time in step with the graph.
constexpr int kMaxRounds = 8;
/// A value is worth a launch if it is a large one's size, divided by this.
constexpr int64_t kSmallDivisor = 8;

/// The one store of a kernel's output, if it sets each element at a position of its own.
StoreOp plainStoreOf(OpResult result) {
  auto kernel = dyn_cast<KernelOp>(result.getOwner());
  if (!kernel || tiedOperand(result) != nullptr) return {};
  Value buffer = kernel.getOutputBuffer(result.getResultNumber());
  auto store = buffer.hasOneUse() ? dyn_cast<StoreOp>(*buffer.user_begin()) : StoreOp();
  return store && store.getIndices().empty() && !store.getAccumulate() ? store : StoreOp();
}

/// Making a kernel's result anew for its readers after the peak.
struct Remake {
  OpResult result;
  /// The first of those readers.
  int64_t step = 0;
  /// The values of the kernel's body that its other results have.
  llvm::MapVector<Value, OpResult> loaded;
  SetVector<Value> sources;
  int64_t bytesSaved = 0;
  /// None if the kernel only moves.
  int64_t bytesMoved = 0;

  double cost() const { return static_cast<double>(bytesMoved) / static_cast<double>(bytesSaved); }
};

class PeakRound {
 public:
  explicit PeakRound(func::FuncOp function) : held_(function), peak_(held_.peakStep()) {}

  /// False if nothing changed.
  bool run(int64_t limit, int64_t leastBytes) {
    int64_t excess = held_.peak() - limit;
    std::vector<Remake> remakes;
    for (Operation* op : ArrayRef(held_.steps).take_front(peak_ + 1)) {
      for (OpResult result : op->getResults()) {
        if (!held_.isTemporary(result) || bytesOf(result) < leastBytes) continue;
        if (excess <= 0 && op->getNumResults() != 1) continue;
        std::optional<Remake> remake = plan(result);
        if (remake && remake->bytesSaved >= leastBytes) remakes.push_back(std::move(*remake));
      }
    }
    llvm::stable_sort(remakes, [](const Remake& a, const Remake& b) { return a.cost() < b.cost(); });
    DenseSet<Value> dropped;
    DenseSet<Value> kept;
    SetVector<Operation*> changed;
    for (const Remake& remake : remakes) {
      if (remake.bytesMoved > 0 && excess <= 0) break;
      if (kept.contains(remake.result) || llvm::any_of(remake.sources, [&](Value v) { return dropped.contains(v); }))
        continue;
      dropped.insert(remake.result);
      kept.insert_range(remake.sources);
      excess -= remake.bytesSaved;
      changed.insert(remake.result.getOwner());
      apply(remake);
    }
    for (Operation* op : changed) dropUnusedOutputs(cast<KernelOp>(op));
    return !changed.empty();
  }

 private:
  std::optional<Remake> plan(OpResult result) const {
    StoreOp store = plainStoreOf(result);
    if (!store || store.getPerRow() || held_.endOf(result) <= peak_) return std::nullopt;
    auto kernel = cast<KernelOp>(result.getOwner());
    Remake remake{.result = result, .step = held_.endOf(result), .bytesSaved = bytesOf(result)};
    bool isReadBefore = false;
    for (Operation* user : result.getUsers()) {
      int64_t step = held_.stepOf(user);
      if (step == peak_) return std::nullopt;
      isReadBefore |= step < peak_;
      if (step > peak_) remake.step = std::min(remake.step, step);
    }

    DenseMap<Value, OpResult> stored;
    for (OpResult other : kernel->getResults()) {
      StoreOp its = other != result ? plainStoreOf(other) : StoreOp();
      if (its && (its.getPerRow() || held_.endOf(other) >= remake.step)) stored[its.getValue()] = other;
    }
    for (Operation* op : opsBehind(store, [&](Value value) { return stored.contains(value); })) {
      // In another kernel, a reduction could add in another order. A check has its place in the order of errors.
      if (isa<RowReduceOp, CheckIndexOp, PhiloxOp>(op)) return std::nullopt;
      if (auto load = dyn_cast<LoadOp>(op)) remake.sources.insert(operandFor(load.getBuffer()));
      for (Value operand : op->getOperands()) {
        if (OpResult other = stored.lookup(operand)) {
          remake.loaded[operand] = other;
          remake.sources.insert(other);
        }
      }
    }
    int64_t moved = bytesOf(result);
    for (Value source : remake.sources) {
      if (!held_.isIntactAt(source, remake.step)) return std::nullopt;
      if (held_.endOf(source) < remake.step) remake.bytesSaved -= bytesOf(source);
      moved += bytesOf(source);
    }
    remake.bytesMoved = isReadBefore || kernel.getNumResults() != 1 ? moved : 0;
    return remake;
  }

  void apply(const Remake& remake) const {
    KernelCopier copier(cast<KernelOp>(remake.result.getOwner()));
    for (auto [inner, other] : remake.loaded) copier.loadInstead(inner, other, plainStoreOf(other).getAddress()[0]);
    copier.copyOutput(remake.result);
    OpBuilder outer(held_.steps[remake.step]);
    KernelOp again = copier.finish(outer);
    Value(remake.result).replaceUsesWithIf(again.getResult(0), [&](OpOperand& use) {
      return held_.stepOf(use.getOwner()) > peak_;
    });
  }

  static void dropUnusedOutputs(KernelOp kernel) {
    auto used = llvm::filter_to_vector(kernel->getResults(), [](OpResult result) { return !result.use_empty(); });
    if (used.size() == kernel.getNumResults()) return;
    if (used.empty()) return kernel.erase();
    // With fewer outputs, its rows might be shared out otherwise.
    if (containsAny<RowReduceOp, ColumnReduceOp>(kernel)) return;
    KernelCopier copier(kernel);
    for (OpResult result : used) copier.copyOutput(result);
    OpBuilder outer(kernel);
    KernelOp smaller = copier.finish(outer);
    for (auto [result, made] : llvm::zip(used, smaller.getOutputs())) result.replaceAllUsesWith(made);
    kernel.erase();
  }

  HeldMemory held_;
  int64_t peak_;
};

/// For each output of a kernel, a large temporary that it could take over, or -1.
SmallVector<int64_t> findOverwrites(KernelOp kernel, const HeldMemory& held, int64_t largeBytes) {
  SmallVector<int64_t> ties(kernel.getNumResults(), -1);
  // Such a kernel would skip the stores of an element whose index is bad.
  if (containsAny<CheckIndexOp>(kernel)) return ties;
  for (OpResult result : kernel->getResults()) {
    StoreOp store = plainStoreOf(result);
    if (!store || store.getPerRow() || !held.isTemporary(result) || bytesOf(result) < largeBytes) continue;
    for (auto [number, operand] : llvm::enumerate(kernel.getOperands())) {
      if (operand.getType() != result.getType() || !held.isTemporary(operand) ||
          held.endOf(operand) != held.stepOf(kernel) || llvm::is_contained(ties, number) ||
          llvm::is_contained(kernel.getTies(), number) || !canOverwrite(kernel, operand, result.getResultNumber())) {
        continue;
      }
      ties[result.getResultNumber()] = static_cast<int64_t>(number);
      break;
    }
  }
  return ties;
}

/// Elsewhere it would save nothing, and make two kernels of one.
void overwriteAtPeak(func::FuncOp function, int64_t largeBytes) {
  HeldMemory held(function);
  SmallVector<std::pair<KernelOp, SmallVector<int64_t>>> overwrites;
  SmallVector<int64_t> bytes = held.bytes;
  for (KernelOp kernel : function.getOps<KernelOp>()) {
    overwrites.emplace_back(kernel, findOverwrites(kernel, held, largeBytes));
    for (auto [tie, result] : llvm::zip(overwrites.back().second, kernel.getOutputs()))
      bytes[held.stepOf(kernel)] -= tie >= 0 ? bytesOf(result) : 0;
  }
  int64_t enough = *llvm::max_element(bytes);
  for (auto& [kernel, ties] : overwrites) {
    if (held.bytes[held.stepOf(kernel)] <= enough) continue;
    for (auto [tie, old] : llvm::zip(ties, kernel.getTies())) tie = std::max(tie, old);
    kernel.setTies(ties);
  }
}

struct LowerPeak : impl::LowerPeakBase<LowerPeak> {
  using LowerPeakBase::LowerPeakBase;

  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    for (int round = 0; round < kMaxRounds; ++round) {
      if (!PeakRound(getOperation()).run(limit, std::max<int64_t>(largeBytes / kSmallDivisor, 1))) break;
    }
    overwriteAtPeak(getOperation(), largeBytes);
  }
};

}  // namespace
}  // namespace bide
