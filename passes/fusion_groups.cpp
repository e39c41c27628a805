#include "passes/fusion_groups.h"

#include "passes/memory_flow.h"

using namespace mlir;

namespace bide {
namespace {

constexpr size_t kMaxOperations = 800;
constexpr size_t kMaxBuffers = 64;
/// Two rows of a 5x5 window's weight gradient.
constexpr int kMaxReductions = 10;
/// A GPU block keeps a whole row's column sums in registers.
constexpr int64_t kMaxColumnSums = 16384;
constexpr size_t kSiblingsTried = 8;
constexpr size_t kMaxFollowers = 8;
constexpr int kMaxCallsPassed = 3;

FusionGroup::Read describe(KernelOp kernel, LoadOp load) {
  ExprRange space = kernel.getSpace();
  FusionGroup::Read read{.source = kernel.getOperand(cast<BlockArgument>(load.getBuffer()).getArgNumber())};
  Expr position = (space[0] == 1 ? 0 : Expr::dim(0) * space[1]) + (space[1] == 1 ? 0 : Expr::dim(1));
  std::optional<Expr> repeat = product(space).exactDiv(numelOf(read.source));
  if (repeat && *repeat != 0 && load.getAddress()[0] == Ranges(space).div(position, *repeat)) read.repeat = repeat;
  return read;
}

/// The count of a loss's targets must not wait for its softmax, or the gradient, which needs both, cannot join that.
bool wouldHoldUp(const FusionGroup& small, const FusionGroup& other) {
  constexpr int64_t kMuchLarger = 64;
  int64_t elements = std::max(product(small.space).estimate(), product(other.space).estimate());
  auto isLarge = [&](FusionGroup* group) {
    return group->rowReductions > 0 && product(group->space).estimate() > kMuchLarger * elements;
  };
  return small.rowReductions > 0 && llvm::none_of(small.before, isLarge) && llvm::any_of(other.before, isLarge);
}

/// Whether each position reads several elements of a large buffer and of a small one, as a convolution does.
bool weighsWindow(KernelOp kernel) {
  constexpr unsigned kMinLoads = 4;
  constexpr int64_t kMinUsesOfWeight = 16;
  // Below this, the launch that fusion saves counts for more.
  constexpr int64_t kMinPositions = 1 << 21;
  int64_t positions = product(kernel.getSpace()).estimate();
  if (positions < kMinPositions) return false;
  bool hasWeights = false;
  bool hasWindow = false;
  for (auto [input, argument] : llvm::zip(kernel.getOperands(), kernel.getBody()->getArguments())) {
    if (input.getType().isIntOrFloat() || !argument.hasNUsesOrMore(kMinLoads)) continue;
    bool isSmall = numelOf(input).estimate() * kMinUsesOfWeight <= positions;
    (isSmall ? hasWeights : hasWindow) = true;
  }
  return hasWeights && hasWindow;
}

/// One block of a GPU has a row to itself.
bool wouldLeaveGpuIdle(const FusionGroup& flat, const FusionGroup& rows) {
  constexpr int64_t kFewRows = 8;
  constexpr int64_t kMaxLoadsOfBlock = 1 << 17;
  return rows.rowReductions > 0 && rows.space[0].estimate() < kFewRows &&
         rows.space[1].estimate() * std::ssize(flat.reads) > kMaxLoadsOfBlock;
}

/// Whether `first`, to save next to nothing, would keep a large result of a call until `second` runs. In a loop over
/// chunks, that would keep every chunk.
bool wouldHoldChunk(const FusionGroup& first, const FusionGroup& second) {
  constexpr int64_t kLarge = 4 << 20;
  constexpr int64_t kHeldPerSaved = 64;
  int64_t held = 0;
  int64_t saved = 0;
  for (Value operand : first.operands) {
    if (operand.getType().isIntOrFloat()) continue;
    if (second.operands.contains(operand)) {
      saved += bytesOf(operand);
    } else if (operand.getDefiningOp<CallOp>()) {
      bool isLastReader = llvm::all_of(
          operand.getUsers(), [&](Operation* user) { return user->isBeforeInBlock(second.members.front().op); });
      held += isLastReader ? bytesOf(operand) : 0;
    }
  }
  for (const FusionMember& member : first.members) {
    for (Value result : member.op->getResults()) saved += second.operands.contains(result) ? bytesOf(result) : 0;
  }
  return held >= kLarge && held > kHeldPerSaved * saved;
}

void order(FusionGroup& earlier, FusionGroup& later) {
  if (&earlier == &later) return;
  earlier.after.insert(&later);
  later.before.insert(&earlier);
}

}  // namespace

FusionPlanner::FusionPlanner(func::FuncOp function, bool gpu, bool explain)
    : function_(function), gpu_(gpu), explain_(explain), destinations_(findDestinations(function)) {}

void FusionPlanner::findLateUpdates() {
  bool beforeCall = false;
  for (Operation& op : llvm::reverse(function_.front().without_terminator())) {
    beforeCall |= isa<CallOp>(op);
    if (!beforeCall || !isa<KernelOp>(op) || op.getNumResults() != 1 || !destinations_.contains(op.getResult(0)))
      continue;
    auto isSmall = [](Value value) { return value.getType().isIntOrFloat() || bytesOf(value) <= kMaxLateBytes; };
    bool unread = llvm::all_of(op.getUsers(), llvm::IsaPred<func::ReturnOp>);
    if (unread && isSmall(op.getResult(0)) && llvm::all_of(op.getOperands(), isSmall)) late_.insert(&op);
  }
}

FusionGroup& FusionPlanner::addGroup(Operation* op) {
  FusionGroup& group = groups_.emplace_back();
  groupOf_[op] = &group;
  group.members.push_back({.op = op});
  group.programOrder = {static_cast<int64_t>(groups_.size())};
  for (Value operand : op->getOperands()) {
    if (FusionGroup* producer = groupOf_.lookup(operand.getDefiningOp())) order(*producer, group);
    group.operands.insert(operand);
    firstUses_.try_emplace(operand, group.programOrder[0]);
  }
  callsUpTo_.push_back(callsUpTo_.back() + (isa<CallOp>(op) ? 1 : 0));
  // Staying behind the other readers of what it overwrites lets an update run in place.
  for (Value result : op->getResults()) {
    OpOperand* tied = tiedOperand(result);
    group.closed |= tied != nullptr;
    for (Operation* reader : readers_.lookup(tied != nullptr ? tied->get() : Value(destinations_.lookup(result)))) {
      order(*groupOf_[reader], group);
    }
  }
  for (Value operand : group.operands) readers_[operand].push_back(op);

  auto kernel = dyn_cast<KernelOp>(op);
  group.closed |= !kernel || hasContraction(kernel);
  if (!kernel || hasContraction(kernel)) return group;
  group.space = Exprs(kernel.getSpace());
  group.weighsWindow = weighsWindow(kernel);
  group.chunk = static_cast<int64_t>(kernel.getChunk());
  for (Operation& inner : *kernel.getBody()) {
    ++group.operations;
    group.rowReductions += isa<RowReduceOp>(inner) ? 1 : 0;
    group.columnReductions += isa<ColumnReduceOp>(inner) ? 1 : 0;
    if (auto load = dyn_cast<LoadOp>(inner)) group.reads.push_back(describe(kernel, load));
    if (auto store = dyn_cast<StoreOp>(inner); store && store.getPerRow()) {
      unsigned argument = cast<BlockArgument>(store.getBuffer()).getArgNumber();
      perRowOutputs_.insert(kernel.getResult(argument - kernel.getNumOperands()));
    }
  }
  return group;
}

/// Producers, and siblings that read the same large inputs, by the bytes that merging would save.
SmallVector<FusionGroup*> FusionPlanner::candidates(const FusionGroup& group) const {
  llvm::MapVector<FusionGroup*, int64_t> saved;
  for (Value operand : group.operands) {
    if (operand.getType().isIntOrFloat()) continue;
    if (FusionGroup* producer = groupOf_.lookup(operand.getDefiningOp())) saved[producer] += 2 * bytesOf(operand);
    if (numelOf(operand).estimate() * 4 < product(group.space).estimate()) continue;
    for (Operation* reader : ArrayRef(readers_.at(operand)).take_back(kSiblingsTried)) {
      saved[groupOf_.lookup(reader)] += bytesOf(operand);
    }
  }
  saved.remove_if([&](const auto& entry) { return entry.first == &group || entry.first->closed; });
  auto ranked = saved.takeVector();
  llvm::stable_sort(ranked, [](const auto& a, const auto& b) { return a.second > b.second; });
  return llvm::to_vector(llvm::make_first_range(ranked));
}

FusionPlanner::Fit FusionPlanner::fitSpaces(const FusionGroup& first, const FusionGroup& second) const {
  if (product(first.space) != product(second.space)) {
    auto fitsRows = [](const FusionGroup& flat, const FusionGroup& rows) {
      return flat.isFlat() && rows.rowReductions > 0 && product(flat.space) == rows.space[0];
    };
    if (fitsRows(first, second)) return {.firstPerRow = true};
    if (fitsRows(second, first)) return {.secondPerRow = true};
    return {.refusal = "they differ in size"};
  }
  if (gpu_ && first.isFlat() != second.isFlat()) {
    const FusionGroup& flat = first.isFlat() ? first : second;
    if (flat.weighsWindow) return {.refusal = "a window's weights are shared only in a loop"};
    if (wouldLeaveGpuIdle(flat, first.isFlat() ? second : first)) return {.refusal = "few blocks would do much work"};
  }
  if (first.isFlat() || second.isFlat()) return {};
  if (first.space != second.space) return {.refusal = "they reduce over different rows"};
  if (first.chunk != 0 && second.chunk != 0 && first.chunk != second.chunk)
    return {.refusal = "they differ in chunk size"};
  int columnReductions = first.columnReductions + second.columnReductions;
  if (gpu_ && first.rowReductions + second.rowReductions > 0 && columnReductions > 0) {
    const Expr& columns = first.space[1];
    if (!columns.isConstant() || columns.constantPart() * columnReductions > kMaxColumnSums) {
      return {.refusal = "the column sums of a row would not fit in registers"};
    }
  }
  return {};
}

FusionPlanner::Fit FusionPlanner::fit(const FusionGroup& first, const FusionGroup& second) const {
  if (late_.contains(first.members[0].op) != late_.contains(second.members[0].op)) {
    return {.refusal = "an update of an argument waits until the end"};
  }
  Fit fit = fitSpaces(first, second);
  if (!fit.refusal.empty()) return fit;
  if (wouldHoldUp(first, second) || wouldHoldUp(second, first)) {
    return {.refusal = "a small reduction would have to wait for a large one"};
  }
  size_t buffers = first.operands.size() + second.operands.size() + first.members.size() + second.members.size();
  int reductions = first.rowReductions + second.rowReductions + first.columnReductions + second.columnReductions;
  if (first.operations + second.operations > kMaxOperations || buffers > kMaxBuffers || reductions > kMaxReductions) {
    return {.refusal = "the kernel would be too large"};
  }
  const Expr& columns = (first.isFlat() ? second : first).space[1];
  for (const FusionGroup::Read& read : second.reads) {
    auto producer = read.source.getDefiningOp<KernelOp>();
    if (groupOf_.lookup(producer) != &first) continue;
    if (producer.getChunk() != 0) return {.refusal = "a column reduction must finish first"};
    bool writtenPerRow = fit.firstPerRow || perRowOutputs_.contains(read.source);
    bool readPerRow = fit.secondPerRow || read.perRow;
    Expr wanted = writtenPerRow && !readPerRow ? columns : 1;
    if ((readPerRow && !writtenPerRow) || read.repeat != wanted) {
      return {.refusal = "a value is read elsewhere than where it is computed"};
    }
  }
  return fit;
}

void FusionPlanner::absorb(FusionGroup& first, FusionGroup& second, const Fit& fit) {
  if (fit.firstPerRow || fit.secondPerRow) {
    FusionGroup& flat = fit.firstPerRow ? first : second;
    for (FusionGroup::Read& read : flat.reads) read.perRow = true;
    for (FusionMember& member : flat.members) {
      member.perRow = true;
      perRowOutputs_.insert_range(member.op->getResults());
    }
  }
  if (first.isFlat()) first.space = second.space;
  first.chunk = std::max(first.chunk, second.chunk);
  first.rowReductions += second.rowReductions;
  first.columnReductions += second.columnReductions;
  first.weighsWindow |= second.weighsWindow;
  first.operations += second.operations;
  first.operands.insert_range(second.operands);
  llvm::append_range(first.reads, second.reads);
  for (const FusionMember& member : std::exchange(second.members, {})) {
    first.members.push_back(member);
    groupOf_[member.op] = &first;
  }
  for (FusionGroup* earlier : second.before) {
    earlier->after.remove(&second);
    order(*earlier, first);
  }
  for (FusionGroup* later : second.after) {
    later->before.remove(&second);
    order(first, *later);
  }
}

std::optional<SmallVector<FusionGroup*>> FusionPlanner::followers(FusionGroup& first, const FusionGroup& second) {
  llvm::SmallSetVector<FusionGroup*, 8> found;
  found.insert(&first);
  for (size_t i = 0; i < found.size(); ++i) {
    for (FusionGroup* later : found[i]->after) {
      if (later == &second && i != 0) return std::nullopt;
      if (later->programOrder >= second.programOrder) continue;
      found.insert(later);
      if (found.size() > kMaxFollowers || !isa<KernelOp>(later->members[0].op)) return std::nullopt;
    }
  }
  SmallVector<FusionGroup*> result(found.getArrayRef().drop_front());
  llvm::sort(result, [](FusionGroup* a, FusionGroup* b) { return a->programOrder < b->programOrder; });
  return result;
}

bool FusionPlanner::wouldStallLaunches(const FusionGroup& first, const FusionGroup& second) const {
  if (!gpu_ || callsUpTo_[second.programOrder[0]] - callsUpTo_[first.programOrder[0]] <= kMaxCallsPassed) return false;
  auto arrivesLater = [&](Value operand) {
    return !groupOf_.contains(operand.getDefiningOp()) && firstUses_.at(operand) > first.programOrder[0];
  };
  return !product(second.space).isConstant() || llvm::any_of(second.operands, arrivesLater);
}

FusionGroup* FusionPlanner::tryMerge(FusionGroup* first, FusionGroup* second) {
  if (first->programOrder > second->programOrder) std::swap(first, second);
  bool canHoist =
      llvm::all_of(second->before, [&](FusionGroup* group) { return group->programOrder <= first->programOrder; }) &&
      !wouldStallLaunches(*first, *second);
  std::optional<SmallVector<FusionGroup*>> moved = canHoist ? SmallVector<FusionGroup*>() : followers(*first, *second);
  Fit result = moved ? fit(*first, *second) : Fit{.refusal = "another step must run between them"};
  if (result.refusal.empty() && !canHoist && first->members[0].op->getNumResults() != 0 &&
      holdsManyResults(first->operands, bytesOf(first->members[0].op->getResult(0))) && first->isFlat()) {
    result.refusal = "waiting would hold too much memory";
  }
  bool passesCall = callsUpTo_[second->programOrder[0]] > callsUpTo_[first->programOrder[0]];
  if (result.refusal.empty() && !canHoist && passesCall && wouldHoldChunk(*first, *second))
    result.refusal = "waiting would hold too much memory";
  if (!result.refusal.empty()) {
    if (explain_) {
      emitRemark(second->members.back().op->getLoc(), "not fused: ")
          .append(result.refusal)
          .attachNote(first->members.back().op->getLoc())
          .append("the other kernel");
    }
    return nullptr;
  }
  if (!canHoist) first->programOrder = second->programOrder;
  // Falling numbers put them ahead of any that were moved here before, which may wait for them.
  for (FusionGroup* follower : llvm::reverse(*moved)) {
    follower->programOrder = second->programOrder;
    follower->programOrder.push_back(--moves_);
  }
  absorb(*first, *second, result);
  return first;
}

SmallVector<FusionGroup*> FusionPlanner::plan() {
  if (gpu_) findLateUpdates();
  SmallVector<Operation*> ops;
  for (Operation& op : function_.front().without_terminator()) {
    if (op.hasTrait<InMemory>() && !late_.contains(&op)) ops.push_back(&op);
  }
  llvm::append_range(ops, llvm::reverse(late_));
  for (Operation* op : ops) {
    FusionGroup* group = &addGroup(op);
    if (group->closed) continue;
    for (FusionGroup* candidate : candidates(*group)) {
      if (candidate == group || candidate->members.empty()) continue;
      if (FusionGroup* merged = tryMerge(candidate, group)) group = merged;
    }
  }
  SmallVector<FusionGroup*> result;
  for (FusionGroup& group : groups_) {
    if (!group.members.empty()) result.push_back(&group);
  }
  llvm::sort(result, [](FusionGroup* a, FusionGroup* b) { return a->programOrder < b->programOrder; });
  return result;
}

}  // namespace bide
