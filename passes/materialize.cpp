#include "passes/layout_analysis.h"
#include "passes/memory_flow.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_MATERIALIZE
#include "passes/passes.h.inc"

namespace {

// Work is counted in simple instructions per element, with shared values counted at each use.
constexpr int64_t kMaxWork = 400;
constexpr int64_t kMaxRepeatedWork = 64;
constexpr int64_t kMaxBroadcastWork = 3;
constexpr int64_t kMaxHiddenWork = 16;
constexpr size_t kMaxReads = 32;

/// Recomputing may read a little more than loading the stored value would.
int64_t allowedReads(Value value) { return bytesOf(value) + (bytesOf(value) / 4); }

int64_t workOf(Operation* op) {
  if (isa<PhiloxOp>(op)) return kMaxRepeatedWork;
  if (isa<math::FmaOp, math::AbsFOp, math::CopySignOp>(op)) return 1;
  if (isa<math::MathDialect>(op->getDialect()) ||
      isa<arith::DivFOp, arith::RemFOp, arith::DivSIOp, arith::RemSIOp>(op)) {
    return 8;
  }
  return isa<SplatOp, ReindexOp>(op) ? 0 : 1;
}

bool isBroadcast(Operation* op) {
  auto reindex = dyn_cast<ReindexOp>(op);
  return reindex && reindex.getIndices().empty() &&
         numelOf(reindex).estimate() > 2 * numelOf(reindex.getSource()).estimate();
}

/// Whether the op only spreads its operand over more bytes, so that it is the operand that is worth storing.
bool onlyWidens(Operation* op) {
  bool casts = isa<arith::ExtFOp, arith::ExtUIOp, arith::ExtSIOp, arith::UIToFPOp, arith::SIToFPOp>(op);
  return isBroadcast(op) || (casts && bytesOf(op->getResult(0)) > bytesOf(op->getOperand(0)));
}

/// What it takes to compute a value from memory.
struct Recipe {
  llvm::SmallMapVector<Value, int64_t, 4> bytesRead;
  int64_t work = 0;
  /// The depth of recursion that inlining needs.
  int64_t depth = 0;

  int64_t totalBytes() const { return llvm::sum_of(llvm::make_second_range(bytesRead), int64_t{0}); }
};

class Materializer {
 public:
  explicit Materializer(func::FuncOp function) : block_(function.front()) {
    int64_t position = 0;
    for (Operation& op : block_) positions_[&op] = position++;
    DenseMap<Value, BlockArgument> destinations = findDestinations(function);
    for (Operation& op : block_) {
      for (Value result : op.getResults()) {
        auto pack = dyn_cast<PackOp>(op);
        // A pack moves up to the value that it stores.
        Operation* writer = pack && pack.getValue().getDefiningOp() ? pack.getValue().getDefiningOp() : &op;
        OpOperand* tied = tiedOperand(result);
        Value overwritten = tied != nullptr ? tied->get() : Value(destinations.lookup(result));
        // Any argument but its own destination is updated in a copy.
        auto argument = dyn_cast_if_present<BlockArgument>(overwritten);
        if (argument && destinations.lookup(result) != argument) continue;
        if (overwritten) overwrittenAt_.try_emplace(overwritten, positions_[writer]);
      }
    }
    for (Operation& op : llvm::reverse(block_)) {
      bool endsRecipes = op.getNumResults() != 1 || op.hasTrait<InMemory>() || isa<ReduceOp>(op) ||
                         llvm::any_of(op.getUsers(), llvm::IsaPred<PackOp>);
      int64_t needed = endsRecipes ? positions_[&op] : neededUntil_.lookup(op.getResult(0));
      for (Value operand : op.getOperands()) neededUntil_[operand] = std::max(neededUntil_[operand], needed);
    }
  }

  void run() {
    for (Operation* op : llvm::to_vector(llvm::make_pointer_range(block_))) {
      layouts_.visit(op);
      if (op->getNumResults() != 1 || op->hasTrait<InMemory>() || op->getResult(0).getType().isIntOrFloat()) continue;
      Value value = op->getResult(0);
      recipes_[value] = recipeOf(op);
      auto packs = llvm::make_filter_range(value.getUsers(), llvm::IsaPred<PackOp>);
      if (!packs.empty()) {
        bool isFree = recipes_[value].bytesRead.empty() || isAsCheapAsLoading(value);
        if (!isFree || shouldStore(value)) readFrom(cast<PackOp>(*packs.begin()));
      } else if (shouldStore(value)) {
        ImplicitLocOpBuilder builder(op->getLoc(), op);
        Type flat = tensorType(numelOf(value), getElementTypeOrSelf(value));
        readFrom(PackOp::create(builder, flat, value, layouts_.denseStrides(value)));
      }
    }
  }

 private:
  Recipe recipeOf(Operation* op) const {
    Recipe recipe{.work = workOf(op)};
    int64_t elements = numelOf(op->getResult(0)).estimate();
    for (Value operand : op->getOperands()) {
      auto read = [&](Value memory, int64_t bytes) {
        int64_t& known = recipe.bytesRead[memory];
        known = std::max(known, std::min(bytes, elements * bytesPerElement(memory.getType())));
      };
      if (isInMemory(operand)) read(operand, bytesOf(operand));
      auto inner = recipes_.find(operand);
      if (inner == recipes_.end()) continue;
      for (auto [memory, bytes] : inner->second.bytesRead) read(memory, bytes);
      recipe.work += inner->second.work;
      recipe.depth = std::max(recipe.depth, inner->second.depth + 1);
    }
    return recipe;
  }

  /// Those of a widened copy count as the value's own.
  static SmallVector<OpOperand*> usesOf(Value value) {
    SmallVector<OpOperand*> uses;
    for (OpOperand& use : value.getUses()) {
      Operation* user = use.getOwner();
      bool passesOn = onlyWidens(user) && llvm::none_of(user->getUsers(), llvm::IsaPred<PackOp>);
      if (passesOn) llvm::append_range(uses, usesOf(user->getResult(0)));
      if (!passesOn || isBroadcast(user)) uses.push_back(&use);
    }
    return uses;
  }

  /// Whether a value that is stored for a call is better made again by its other users, from memory that is kept until
  /// then anyway. They often read that too.
  bool isAsCheapAsLoading(Value value) const {
    const Recipe& recipe = recipes_.at(value);
    auto isKept = [&](const auto& read) {
      return read.second * 4 < bytesOf(value) || (isa_and_present<CallOp>(read.first.getDefiningOp()) &&
                                                  neededUntil_.lookup(read.first) >= neededUntil_.lookup(value));
    };
    return recipe.work <= kMaxHiddenWork && recipe.totalBytes() <= allowedReads(value) &&
           llvm::all_of(recipe.bytesRead, isKept);
  }

  bool shouldStore(Value value) const {
    const Recipe& recipe = recipes_.at(value);
    if (value.getDefiningOp<ReduceOp>()) return true;
    if (onlyWidens(value.getDefiningOp())) return false;
    if (recipe.work > kMaxWork || recipe.depth > kMaxWork || recipe.bytesRead.size() > kMaxReads) return true;
    if (holdsManyResults(llvm::make_first_range(recipe.bytesRead), bytesOf(value))) return true;
    int64_t lastUse = 0;
    SmallVector<OpOperand*> uses = usesOf(value);
    for (OpOperand* use : uses) {
      Operation* user = use->getOwner();
      lastUse = std::max(lastUse, positions_.lookup(user));
      bool repeats = isa<ReindexOp>(user) && numelOf(user->getResult(0)).estimate() > 2 * numelOf(value).estimate();
      int64_t mostWork = recipe.bytesRead.empty() ? kMaxRepeatedWork : kMaxBroadcastWork;
      if (repeats && use->getOperandNumber() == 0 && recipe.work > mostWork) return true;
    }
    // Waiting until its input has been overwritten would cost a copy of that input.
    auto goesStale = [&](const auto& read) { return overwrittenAt_.lookup_or(read.first, lastUse) < lastUse; };
    if (llvm::any_of(recipe.bytesRead, goesStale)) return true;
    auto users = llvm::map_to_vector(uses, [](OpOperand* use) { return use->getOwner(); });
    llvm::erase_if(users, isBroadcast);
    if (llvm::all_equal(users)) return false;
    int64_t allowed = allowedReads(value);
    if (recipe.work > kMaxRepeatedWork) return true;
    if (recipe.totalBytes() <= allowed) return false;
    Operation* last = *llvm::max_element(
        users, [&](Operation* a, Operation* b) { return positions_.lookup(a) < positions_.lookup(b); });
    return recipe.totalBytes() > allowed + bytesOf(value) ||
           recipe.totalBytes() - bytesReadAnyway(recipe, value, last) > allowed;
  }

  /// How much of a recipe `user` reads in any case, as a batch norm's backward reads what gave its ReLU's mask.
  int64_t bytesReadAnyway(const Recipe& recipe, Value value, Operation* user) const {
    constexpr size_t kMaxVisited = 16;
    llvm::SmallSetVector<Operation*, kMaxVisited> sources;
    sources.insert(user);
    llvm::SmallDenseSet<Value> read;
    for (size_t i = 0; i < std::min(sources.size(), kMaxVisited); ++i) {
      if (sources[i] == value.getDefiningOp() || !isElementwise(sources[i])) continue;
      for (Value operand : sources[i]->getOperands()) {
        auto known = recipes_.find(operand);
        if (known == recipes_.end()) {
          if (operand.getDefiningOp() != nullptr) sources.insert(operand.getDefiningOp());
        } else if (operand != value) {
          read.insert_range(llvm::make_first_range(known->second.bytesRead));
        }
      }
    }
    return llvm::sum_of(llvm::map_range(read, [&](Value memory) { return recipe.bytesRead.lookup(memory); }),
                        int64_t{0});
  }

  /// Makes the other users of a stored value read it back.
  void readFrom(PackOp pack) {
    Value value = pack.getValue();
    pack->moveAfter(value.getDefiningOp());
    ImplicitLocOpBuilder builder(pack.getLoc(), pack->getNextNode());
    auto layout = ViewType::get(pack.getContext(), getElementTypeOrSelf(value), sizesOf(value), pack.getStrides(), 0);
    auto stored = ReindexOp::create(builder, value.getType(), pack, ExprRange(layout.getAddress()), ValueRange());
    value.replaceAllUsesExcept(stored, pack);
    layouts_.visit(pack);
    layouts_.visit(stored);
    recipes_[stored] = recipeOf(stored);
  }

  Block& block_;
  LayoutAnalysis layouts_;
  DenseMap<Operation*, int64_t> positions_;
  DenseMap<Value, int64_t> overwrittenAt_;
  /// The last op that would read a value, if nothing were stored but what has to be.
  DenseMap<Value, int64_t> neededUntil_;
  DenseMap<Value, Recipe> recipes_;
};

struct Materialize : impl::MaterializeBase<Materialize> {
  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    Materializer(getOperation()).run();
    eraseDeadOps(getOperation().front());
  }
};

}  // namespace
}  // namespace bide
