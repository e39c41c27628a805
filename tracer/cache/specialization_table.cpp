#include "tracer/cache/specialization_table.h"

#include <absl/hash/hash.h>

#include "tracer/cache/compile_policy.h"

namespace bide {
namespace {

// These bound the table's memory, and the time of a search in it.
constexpr size_t kMaxSetsOfPath = 16;
constexpr size_t kMaxShapesOfSet = 16;
constexpr size_t kMaxStoredOperands = 2'000'000;
/// The first fit of sizes takes this many shapes. More seldom tell more sizes apart.
constexpr size_t kMaxSamples = 4;
/// To share a program, a step does at most one part in this many more.
constexpr int64_t kWideningShare = 32;
/// Among many graphs in a random order, some come at even intervals, but seldom at ones as short as this.
constexpr int64_t kShortPeriod = 4;

void invalidate(Specialization& specialization, const char* recompileReason) {
  specialization.program.reset();
  specialization.compiling.reset();
  specialization.uncompilable |= specialization.compiles >= compile_policy::kMaxRecompiles;
  if (specialization.compiles != 0) specialization.recompileReason = recompileReason;
}

/// The bytes that are written, to temporaries too, or kept, for the sake of the live buffers.
int64_t costOf(const Graph& graph, const std::vector<bool>& live) {
  std::vector<bool> needed = graph.nodesFor(live);
  int64_t bytes = 0;
  for (size_t node = 0; node < needed.size(); ++node) {
    for (int buffer : graph.writtenBy(graph.nodes[node])) bytes += needed[node] ? graph.buffers[buffer]->bytes : 0;
  }
  for (const LazyStorage* buffer : graph.buffers) bytes += live[buffer->index] ? buffer->bytes : 0;
  return bytes;
}

}  // namespace

void SpecializationTable::widen(const Graph& graph, std::vector<bool>& live) const {
  auto sets = sets_.find(graph.nodes.back().trieNode);
  if (sets == sets_.end() || sets->second.size() < 2) return;
  const std::vector<bool>* widest = &live;
  std::optional<int64_t> budget;
  for (const SpecializationSet& set : sets->second) {
    if (set.hitCount < 2 || set.live == *widest || !std::ranges::equal(*widest, set.live, std::less_equal())) continue;
    if (!budget) budget = costOf(graph, live) * (kWideningShare + 1) / kWideningShare;
    if (costOf(graph, set.live) <= *budget) widest = &set.live;
  }
  live = *widest;
}

SpecializationTable::SpecializationSet& SpecializationTable::setOf(const Graph& graph, const std::vector<bool>& live) {
  if (storedOperands_ > kMaxStoredOperands) *this = {};
  std::vector<SpecializationSet>& sets = sets_[graph.nodes.back().trieNode];
  auto found = std::ranges::find(sets, live, &SpecializationSet::live);
  if (found == sets.end()) {
    if (sets.size() == kMaxSetsOfPath) sets.pop_back();
    found = sets.insert(sets.end(), {.live = live});
  }
  std::rotate(sets.begin(), found, found + 1);
  return sets.front();
}

Specialization& SpecializationTable::fixedSpecializationOf(const Graph& graph, SpecializationSet& set, int64_t scope) {
  auto& specializations = set.fixed;
  if (std::exchange(set.scope, scope) != scope) set.shapesInScope = 0;
  auto found = std::ranges::find(specializations, Shape(graph), &Specialization::shape);
  if (found != specializations.begin() || found == specializations.end() || set.shapesInScope == 0) ++set.shapesInScope;
  if (found == specializations.end()) {
    bool hasProgram = std::ranges::any_of(specializations, &Specialization::compiles);
    if (specializations.size() == kMaxShapesOfSet) specializations.pop_back();
    found = specializations.insert(specializations.end(), std::make_shared<Specialization>(graph, set.live));
    (*found)->firstSeen = set.hitCount;
    if (hasProgram || set.symbolic) (*found)->recompileReason = "it has other sizes";
    ++set.shapes;
  }
  std::rotate(specializations.begin(), found, found + 1);
  ++set.hitCount;
  Specialization& specialization = *specializations.front();
  if (!specialization.offsets.match(graph)) {
    specialization.offsets.generalize(graph);
    invalidate(specialization, "a storage offset changed");
  }
  return specialization;
}

bool SpecializationTable::wantsSymbolic(const Graph& graph, const SpecializationSet& set, Policy policy,
                                        bool interrupted) {
  const Specialization& fixed = *set.fixed.front();
  if (policy == Policy::Never || !fixed.program.expired()) return false;
  if (set.symbolic)
    return !set.symbolic->uncompilable && !compile_policy::deservesOwnProgram(graph, fixed, set.hitCount);
  if (fixed.hitCount > 1 || set.fixed.size() < 2) return false;
  bool hasProgram = std::ranges::any_of(set.fixed, &Specialization::compiles);
  return compile_policy::wantsSymbolicSizes(graph, {set.shapes, set.shapesInScope, hasProgram, interrupted}, policy);
}

void SpecializationTable::generalize(const Graph& graph, SpecializationSet& set) {
  if (!set.symbolic) {
    set.symbolic = std::make_shared<Specialization>(graph, set.live);
    set.symbolic->recompileReason = "its sizes changed, and are now arguments";
    for (size_t i = 1; i < std::min(kMaxSamples, set.fixed.size()); ++i)
      set.symbolic->sizes.generalize(set.fixed[i]->shape, set.fixed[i]->offsets.sample());
  } else if (set.symbolic->sizes.match(graph)) {
    return;
  }
  set.symbolic->sizes.generalize(set.fixed.front()->shape, SymbolicOffsets(graph).sample());
  invalidate(*set.symbolic, "its sizes changed in a new way");
}

std::shared_ptr<Specialization> SpecializationTable::find(const Graph& graph, const std::vector<bool>& live,
                                                          const Settings& settings, bool interrupted) {
  SpecializationSet& set = setOf(graph, live);
  size_t stored = set.fixed.size();
  auto noteHit = [&](Specialization& specialization) {
    ++specialization.hitCount;
    int64_t period = clock_ - specialization.lastSeen;
    bool hasSameNeighbours =
        paths_ - specialization.pathsAtLast == specialization.pathsAtLast - specialization.pathsBefore;
    specialization.isPeriodic = specialization.hitCount > 2 &&
                                period == specialization.lastSeen - specialization.seenBefore &&
                                (period <= kShortPeriod || hasSameNeighbours);
    specialization.seenBefore = std::exchange(specialization.lastSeen, clock_);
    specialization.pathsBefore = std::exchange(specialization.pathsAtLast, paths_);
  };
  ++clock_;
  paths_ += absl::HashOf(graph.nodes.back().trieNode);
  noteHit(fixedSpecializationOf(graph, set, settings.scope));
  if (set.fixed.size() > stored) storedOperands_ += graph.operands.size();
  if (!wantsSymbolic(graph, set, settings.policy, interrupted)) return set.fixed.front();
  generalize(graph, set);
  noteHit(*set.symbolic);
  return set.symbolic;
}

void SpecializationTable::sweep(OpMetaCache::Set& kept) {
  storedOperands_ = 0;
  for (auto& [leaf, sets] : sets_) {
    for (SpecializationSet& set : sets) {
      if (set.symbolic) {
        set.symbolic->shape.metas.clear();
        std::erase_if(set.fixed, [](const auto& specialization) { return specialization->hitCount == 1; });
      }
      for (const std::shared_ptr<Specialization>& specialization : set.fixed) {
        kept.insert(specialization->shape.metas.begin(), specialization->shape.metas.end());
        storedOperands_ += specialization->offsets.count();
      }
    }
  }
}

}  // namespace bide
