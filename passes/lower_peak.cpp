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
  if (!kernel || hasContraction(kernel) || tiedOperand(result) != nullptr) return {};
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
      if (auto load = dyn_cast<LoadOp>(op)) remake.sources.insert(outerValue(load.getBuffer()));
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

/// The loads by which a small kernel takes samples of a temporary, as a loss does of its logits, if they could all be
/// made before `step`.
SmallVector<LoadOp> earlySamples(Operation* reader, Value temporary, Operation* step) {
  auto kernel = dyn_cast<KernelOp>(reader);
  if (!kernel || !takesSamples(kernel, temporary)) return {};
  auto comesLate = [&](Operation* op) {
    return isa<RowReduceOp>(op) || llvm::any_of(op->getOperands(), [&](Value operand) {
             Operation* source = isa<BlockArgument>(operand) ? outerValue(operand).getDefiningOp() : nullptr;
             return source != nullptr && !source->isBeforeInBlock(step);
           });
  };
  SmallVector<LoadOp> loads = loadsFrom(kernel, temporary);
  if (llvm::any_of(loads, [&](LoadOp load) { return llvm::any_of(opsBehind(load), comesLate); })) return {};
  return loads;
}

/// Makes a reader of samples need the temporary only before `step`.
void sampleBefore(KernelOp reader, Value temporary, Operation* step) {
  auto isReady = [&](Value operand) {
    return operand.getDefiningOp() == nullptr || operand.getDefiningOp()->isBeforeInBlock(step);
  };
  if (llvm::all_of(reader.getOperands(), isReady)) return reader->moveBefore(step);
  SmallVector<LoadOp> loads = loadsFrom(reader, temporary);
  KernelCopier samples(reader);
  for (LoadOp load : loads) samples.storeDensely(load);
  OpBuilder outer(step);
  KernelOp taker = samples.finish(outer);
  KernelCopier rest(reader);
  for (auto [load, taken] : llvm::zip(loads, taker.getOutputs()))
    rest.loadInstead(load, taken, denseAddress(reader.getSpace()));
  for (OpResult result : reader->getResults()) rest.copyOutput(result);
  outer.setInsertionPoint(reader);
  reader.replaceAllUsesWith(rest.finish(outer).getOutputs());
  reader.erase();
}

/// An output of a kernel that could take over the memory of an operand.
struct Overwrite {
  OpResult result;
  unsigned operand;
  /// The one later reader of the operand, which has to take its samples first.
  KernelOp sampler;
};

std::optional<Overwrite> findOverwrite(OpResult result, ArrayRef<int64_t> ties, const HeldMemory& held) {
  auto kernel = cast<KernelOp>(result.getOwner());
  for (OpOperand& operand : kernel->getOpOperands()) {
    Value old = operand.get();
    if (old.getType() != result.getType() || !held.isTemporary(old) ||
        llvm::is_contained(ties, operand.getOperandNumber()) || !canOverwrite(kernel, old, result.getResultNumber())) {
      continue;
    }
    Overwrite overwrite{.result = result, .operand = operand.getOperandNumber()};
    Operation* last = held.steps[held.endOf(old)];
    if (last == kernel) return overwrite;
    auto isBetween = [&](Operation* user) { return user != last && kernel->isBeforeInBlock(user); };
    if (llvm::any_of(old.getUsers(), isBetween) || earlySamples(last, old, kernel).empty() ||
        llvm::any_of(last->getResults(), [&](Value made) { return held.hasDestination(made); })) {
      continue;
    }
    overwrite.sampler = cast<KernelOp>(last);
    return overwrite;
  }
  return std::nullopt;
}

/// Elsewhere it would save nothing, and make two kernels of one.
void overwriteAtPeak(func::FuncOp function, int64_t largeBytes) {
  HeldMemory held(function);
  SmallVector<Overwrite> overwrites;
  SmallPtrSet<Operation*, 4> samplers;
  SmallVector<int64_t> bytes = held.bytes;
  for (KernelOp kernel : function.getOps<KernelOp>()) {
    // Such a kernel would skip the stores of an element whose index is bad.
    if (containsAny<CheckIndexOp>(kernel) || samplers.contains(kernel)) continue;
    SmallVector<int64_t> ties(kernel.getTies());
    for (OpResult result : kernel->getResults()) {
      StoreOp store = plainStoreOf(result);
      if (!store || store.getPerRow() || !held.isTemporary(result) || bytesOf(result) < largeBytes) continue;
      std::optional<Overwrite> overwrite = findOverwrite(result, ties, held);
      if (!overwrite || (overwrite->sampler && !samplers.insert(overwrite->sampler).second)) continue;
      overwrites.push_back(*overwrite);
      ties[result.getResultNumber()] = overwrite->operand;
      int64_t end = held.endOf(kernel.getOperand(overwrite->operand));
      for (int64_t step = held.stepOf(kernel); step <= end; ++step) bytes[step] -= bytesOf(result);
    }
  }
  int64_t enough = *llvm::max_element(bytes);
  for (auto [result, operand, sampler] : overwrites) {
    auto kernel = cast<KernelOp>(result.getOwner());
    int64_t first = held.stepOf(kernel);
    int64_t last = sampler ? held.stepOf(sampler) : first;
    if (*llvm::max_element(ArrayRef(held.bytes).slice(first, last - first + 1)) <= enough) continue;
    if (sampler) sampleBefore(sampler, kernel.getOperand(operand), kernel);
    SmallVector<int64_t> ties(kernel.getTies());
    ties[result.getResultNumber()] = operand;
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
