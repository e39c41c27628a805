// Finds the groups of steps that row_parts.h should split, and into how many parts.
#include "passes/held_memory.h"
#include "passes/kernel_copier.h"
#include "passes/memory_flow.h"
#include "passes/passes.h"
#include "passes/row_parts.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_SPLITTEMPORARIES
#include "passes/passes.h.inc"

namespace {

/// These bound the search for a group, and the steps that it adds.
constexpr int64_t kMaxSpan = 64;
constexpr size_t kMaxMembers = 24;
constexpr int64_t kMaxParts = 32;
/// At most one byte is copied for this many of the temporaries.
constexpr int64_t kCopyDivisor = 8;
/// The peak has to fall by one part in this many.
constexpr int64_t kGainDivisor = 32;

using OpSet = SmallPtrSet<Operation*, 16>;

/// The results of a kernel that do not depend on any of these steps.
SmallVector<OpResult> independentResults(KernelOp kernel, const OpSet& steps) {
  auto readsSteps = [&](Operation* op) {
    auto load = dyn_cast<LoadOp>(op);
    return load && steps.contains(outerValue(load.getBuffer()).getDefiningOp());
  };
  return llvm::filter_to_vector(kernel->getResults(), [&](OpResult result) {
    return llvm::none_of(kernel.getOutputBuffer(result.getResultNumber()).getUsers(),
                         [&](Operation* writer) { return llvm::any_of(opsBehind(writer), readsSteps); });
  });
}

/// A small kernel that needs all rows of the group, as the mean of a loss does, taken apart into the samples that it
/// takes of the temporaries, the `early` results, which the group may need, and the rest. The kernel stays, unused,
/// until that is final.
class Sampler {
 public:
  Sampler(KernelOp kernel, ArrayRef<Value> large, ArrayRef<OpResult> early) : kernel_(kernel) {
    OpBuilder outer(kernel);
    KernelCopier first(kernel);
    KernelCopier rest(kernel);
    if (SmallVector<LoadOp> loads = loadsFrom(kernel, large); !loads.empty()) {
      // With no rows of its own, it can be cut wherever the temporaries are.
      ExprRange space = kernel.getSpace();
      Exprs flat{1, product(space)};
      KernelCopier samples(kernel, flat, Ranges(flat).delinearize(Expr::dim(1), space, contiguousStrides(space)));
      for (LoadOp load : loads) samples.storeDensely(load);
      taker_ = pieces_.emplace_back(samples.finish(outer));
      for (auto [load, taken] : llvm::zip(loads, taker_.getOutputs()))
        rest.loadInstead(load, taken, denseAddress(space));
    }
    for (KernelCopier* copier : {&first, &rest}) {
      auto results = llvm::filter_to_vector(kernel->getResults(), [&](OpResult result) {
        return llvm::is_contained(early, result) == (copier == &first);
      });
      if (results.empty()) continue;
      for (OpResult result : results) copier->copyOutput(result);
      pieces_.push_back(copier->finish(outer));
      for (auto [result, made] : llvm::zip(results, pieces_.back().getOutputs())) {
        result.replaceAllUsesWith(made);
        replaced_.emplace_back(result, made);
      }
    }
  }

  KernelOp kernel() const { return kernel_; }
  /// Null if it takes no samples.
  KernelOp taker() const { return taker_; }

  void undo() {
    for (auto [result, made] : replaced_) made.replaceAllUsesWith(result);
    for (KernelOp piece : llvm::reverse(pieces_)) piece.erase();
  }

 private:
  KernelOp kernel_;
  KernelOp taker_;
  SmallVector<KernelOp, 3> pieces_;
  SmallVector<std::pair<Value, Value>> replaced_;
};

class Group {
 public:
  /// It has no step before `earliest`.
  Group(Value seed, const HeldMemory& held, int64_t earliest)
      : held_(held), earliest_(earliest), first_(held.stepOf(seed.getDefiningOp())), last_(first_) {
    large_.insert(seed);
  }

  /// False if it cannot be split, and then the graph is as it was.
  bool plan(const SplitTemporariesOptions& options) {
    if (!gather()) return false;
    if (close() && (options.gpu || reducesRows())) chooseParts(options);
    if (parts_ == 0) undo();
    return parts_ != 0;
  }

  int64_t first() const { return first_; }
  int64_t last() const { return last_; }
  int64_t bytesBefore() const { return *std::max_element(&held_.bytes[first_], &held_.bytes[last_ + 1]); }
  int64_t bytesAfter() const { return bytesAfter_; }

  void undo() {
    for (Sampler& sampler : llvm::reverse(samplers_)) sampler.undo();
  }

  void apply() {
    for (Sampler& sampler : samplers_) sampler.kernel().erase();
    for (Operation* follower : llvm::reverse(followers_)) follower->moveAfter(steps_.members.back());
    steps_.split(parts_);
  }

 private:
  /// Finds the steps that make or read the seed, and the temporaries like it that those make or read.
  bool gather() {
    auto isLarge = [&](Value value) { return 2 * numelOf(value).estimate() >= numelOf(large_[0]).estimate(); };
    auto isNearby = [&](Value value) {
      return held_.isTemporary(value) && RowParts::hasRows(value.getDefiningOp()) &&
             held_.stepOf(value.getDefiningOp()) >= earliest_ &&
             held_.endOf(value) - held_.stepOf(value.getDefiningOp()) <= kMaxSpan;
    };
    for (size_t i = 0; i < large_.size(); ++i) {
      Value temporary = large_[i];
      if (!held_.isTemporary(temporary) || !RowParts::hasRows(temporary.getDefiningOp())) return false;
      SmallVector<Operation*> ops{temporary.getDefiningOp()};
      llvm::append_range(ops, temporary.getUsers());
      for (Operation* op : ops) {
        first_ = std::min(first_, held_.stepOf(op));
        last_ = std::max(last_, held_.stepOf(op));
        if (first_ < earliest_ || last_ - first_ > kMaxSpan) return false;
        auto kernel = dyn_cast<KernelOp>(op);
        if (kernel && takesSamples(kernel, temporary) && containsAny<RowReduceOp, ColumnReduceOp>(kernel)) continue;
        if (!RowParts::hasRows(op)) return false;
        steps_.members.insert(op);
        for (Value result : op->getResults()) {
          if (isLarge(result) && !steps_.sumsParts(op)) large_.insert(result);
        }
        for (Value operand : op->getOperands()) {
          if (kernel && isNearby(operand) && isLarge(operand)) large_.insert(operand);
        }
      }
    }
    return true;
  }

  bool isTakenApart(Operation* op) const {
    return llvm::any_of(samplers_, [&](const Sampler& sampler) { return sampler.kernel() == op; });
  }

  SmallVector<Operation*> span() const {
    auto ops = llvm::make_range(held_.steps[first_]->getIterator(), ++held_.steps[last_]->getIterator());
    return llvm::filter_to_vector(llvm::make_pointer_range(ops), [&](Operation* op) { return !isTakenApart(op); });
  }

  /// The members, and all that waits for one. So does an update of an argument, which a failed check has to stop.
  OpSet dependents() const {
    OpSet found(llvm::from_range, steps_.members);
    for (Operation* op : span()) {
      if (updatesArgument(op) ||
          llvm::any_of(op->getOperands(), [&](Value operand) { return found.contains(operand.getDefiningOp()); }))
        found.insert(op);
    }
    return found;
  }

  void takeSmallKernelsApart() {
    auto isNeededSoon = [&](OpResult result) {
      return llvm::any_of(result.getUsers(),
                          [&](Operation* user) { return !held_.steps[last_]->isBeforeInBlock(user); });
    };
    for (Operation* op : span()) {
      auto kernel = dyn_cast<KernelOp>(op);
      if (!kernel || steps_.members.contains(op) || !takesSamples(kernel, large_[0]) || updatesArgument(op)) continue;
      SmallVector<OpResult> early = independentResults(kernel, dependents());
      bool isMixed = early.size() < kernel.getNumResults() && llvm::any_of(early, isNeededSoon);
      if (!isMixed && loadsFrom(kernel, large_.getArrayRef()).empty()) continue;
      if (KernelOp taker = samplers_.emplace_back(kernel, large_.getArrayRef(), early).taker())
        steps_.members.insert(taker);
    }
  }

  /// Adds the steps that lie between two members. The others that wait for a member follow the whole group.
  bool close() {
    takeSmallKernelsApart();
    OpSet waiting = dependents();
    SetVector<Operation*> reversed;
    SmallVector<Operation*> ops = span();
    for (Operation* op : llvm::reverse(ops)) {
      if (!waiting.contains(op)) continue;
      if (steps_.members.contains(op) ||
          llvm::any_of(op->getUsers(), [&](Operation* user) { return reversed.contains(user); })) {
        reversed.insert(op);
      } else if (!reversed.empty()) {
        followers_.insert(followers_.begin(), op);
      }
    }
    steps_.members = {reversed.rbegin(), reversed.rend()};
    // Other calls may have effects, and keep their order.
    auto canMove = [&](Operation* op) { return isa<KernelOp>(op) || RowParts::hasRows(op); };
    return reversed.size() <= kMaxMembers && llvm::all_of(reversed, RowParts::hasRows) &&
           llvm::all_of(followers_, canMove) &&
           llvm::none_of(reversed, [&](Operation* op) { return updatesArgument(op); });
  }

  /// As a loss does to logits, or a minimum to distances.
  bool reducesRows() const {
    return llvm::any_of(steps_.members, [&](Operation* op) {
      auto kernel = dyn_cast<KernelOp>(op);
      return kernel && containsAny<RowReduceOp>(kernel) && !takesSamples(kernel, large_[0]);
    });
  }

  bool updatesArgument(Operation* op) const {
    return llvm::any_of(op->getResults(), [&](Value result) { return held_.hasDestination(result); });
  }

  void chooseParts(const SplitTemporariesOptions& options) {
    int64_t most = std::min(kMaxParts, bytesOf(large_[0]) / options.partBytes);
    int64_t wholeBytes = 0;
    int64_t copiedBytes = 0;
    for (Operation* op : steps_.members) {
      if (isa<CallOp>(op)) most = std::min(most, steps_.rowsOf(op) / options.partRows);
      for (Value result : op->getResults()) {
        if (steps_.sumsParts(op)) {
          bool widens = bytesPerElement(result.getType()) < 4;
          if (widens && !options.gpu) return;
          wholeBytes += bytesOf(result) * (widens ? 2 : 1);
        } else if (!large_.contains(result)) {
          wholeBytes += bytesOf(result);
          copiedBytes += steps_.escapes(result) && RowParts::isCopied(result) ? bytesOf(result) : 0;
        }
      }
    }
    // Whatever the other steps make before the group's end is taken to be held throughout.
    int64_t largeBytes = 0;
    for (int64_t step = first_; step <= last_; ++step) {
      int64_t alive = 0;
      for (Value temporary : large_) {
        bool isAlive = held_.stepOf(temporary.getDefiningOp()) <= step && step <= held_.endOf(temporary);
        alive += isAlive ? bytesOf(temporary) : 0;
      }
      largeBytes = std::max(largeBytes, alive);
      for (Value result : held_.steps[step]->getResults())
        wholeBytes += steps_.isInner(result) || !isInMemory(result) ? 0 : bytesOf(result);
    }
    auto isWhole = [&](Value temporary) {
      return llvm::any_of(temporary.getUsers(),
                          [&](Operation* user) { return !steps_.members.contains(user) && !isTakenApart(user); });
    };
    if (llvm::any_of(large_, isWhole) || copiedBytes * kCopyDivisor > largeBytes) return;
    while (most > 1 && !steps_.canSplit(most)) --most;
    if (most <= 1) return;
    int64_t madeFirst = llvm::sum_of(llvm::map_range(held_.steps[first_]->getResults(), bytesOf), int64_t{0});
    bytesAfter_ = held_.bytes[first_] - madeFirst + wholeBytes + (largeBytes / most);
    if (bytesAfter_ < bytesBefore()) parts_ = most;
  }

  const HeldMemory& held_;
  int64_t earliest_;
  int64_t first_;
  int64_t last_;
  llvm::SmallSetVector<Value, 4> large_;
  SmallVector<Sampler, 1> samplers_;
  RowParts steps_;
  SmallVector<Operation*> followers_;
  int64_t parts_ = 0;
  int64_t bytesAfter_ = 0;
};

struct SplitTemporaries : impl::SplitTemporariesBase<SplitTemporaries> {
  using SplitTemporariesBase::SplitTemporariesBase;

  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    HeldMemory held(getOperation());
    std::vector<Group> groups;
    SmallVector<int64_t> bytes = held.bytes;
    for (int64_t step = 0; step < std::ssize(held.steps); ++step) {
      for (Value result : held.steps[step]->getResults()) {
        if (!isInMemory(result) || bytesOf(result) < 2 * partBytes) continue;
        Group group(result, held, groups.empty() ? 0 : groups.back().last() + 1);
        if (!group.plan({.partBytes = partBytes, .partRows = partRows, .gpu = gpu})) continue;
        std::fill(&bytes[group.first()], &bytes[group.last() + 1], group.bytesAfter());
        step = group.last();
        groups.push_back(std::move(group));
        break;
      }
    }
    int64_t enough = *llvm::max_element(bytes);
    bool gains = (held.peak() - enough) * kGainDivisor >= held.peak();
    // Later groups go first, since they may read what earlier ones replace.
    for (Group& group : llvm::reverse(groups)) {
      if (gains && group.bytesBefore() > enough) {
        group.apply();
      } else {
        group.undo();
      }
    }
  }
};

}  // namespace
}  // namespace bide
