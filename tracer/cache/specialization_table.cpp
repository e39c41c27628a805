#include "tracer/cache/specialization_table.h"

#include "tracer/cache/compile_policy.h"

namespace bide {
namespace {

// These bound the table's memory, and the time of a search in it.
constexpr size_t kMostLineagesOfPath = 16;
constexpr size_t kMostShapesOfLineage = 16;
constexpr size_t kMostStoredOperands = 2'000'000;
/// The first fit of sizes takes this many shapes. More seldom tell more sizes apart.
constexpr size_t kMostSamples = 4;

void outgrow(Variant& variant, const char* novelty) {
  variant.program.reset();
  variant.hopeless |= variant.compiles >= compile_policy::kMostCompilesOfVariant;
  if (variant.compiles != 0) variant.novelty = novelty;
}

}  // namespace

VariantTable::Lineage& VariantTable::lineageOf(const Graph& graph, const std::vector<bool>& live) {
  if (storedOperands_ > kMostStoredOperands) *this = {};
  std::vector<Lineage>& lineages = lineages_[graph.nodes.back().place];
  auto found = std::ranges::find(lineages, live, &Lineage::live);
  if (found == lineages.end()) {
    if (lineages.size() == kMostLineagesOfPath) lineages.pop_back();
    found = lineages.insert(lineages.end(), {.live = live});
  }
  std::rotate(lineages.begin(), found, found + 1);
  return lineages.front();
}

Variant& VariantTable::fixedVariantOf(const Graph& graph, Lineage& lineage, int64_t scope) {
  auto& variants = lineage.fixed;
  if (std::exchange(lineage.scope, scope) != scope) lineage.shapesInScope = 0;
  auto found = std::ranges::find(variants, Shape(graph), &Variant::shape);
  if (found != variants.begin() || found == variants.end() || lineage.shapesInScope == 0) ++lineage.shapesInScope;
  if (found == variants.end()) {
    bool hasProgram = std::ranges::any_of(variants, &Variant::compiles);
    if (variants.size() == kMostShapesOfLineage) variants.pop_back();
    found = variants.insert(variants.end(), std::make_shared<Variant>(graph, lineage.live));
    (*found)->firstSeen = lineage.sightings;
    if (hasProgram || lineage.general) (*found)->novelty = "it has other sizes";
    ++lineage.shapes;
  }
  std::rotate(variants.begin(), found, found + 1);
  ++lineage.sightings;
  Variant& variant = *variants.front();
  if (!variant.offsets.match(graph)) {
    variant.offsets.generalize(graph);
    outgrow(variant, "a storage offset changed");
  }
  return variant;
}

bool VariantTable::wantsGeneral(const Graph& graph, const Lineage& lineage, Policy policy, bool interrupted) {
  const Variant& fixed = *lineage.fixed.front();
  if (policy == Policy::Never || !fixed.program.expired()) return false;
  if (lineage.general)
    return !lineage.general->hopeless && !compile_policy::deservesOwnProgram(graph, fixed, lineage.sightings);
  if (fixed.sightings > 1 || lineage.fixed.size() < 2) return false;
  bool hasProgram = std::ranges::any_of(lineage.fixed, &Variant::compiles);
  return compile_policy::wantsGeneralSizes(graph, {lineage.shapes, lineage.shapesInScope, hasProgram, interrupted},
                                           policy);
}

void VariantTable::generalize(const Graph& graph, Lineage& lineage) {
  if (!lineage.general) {
    lineage.general = std::make_shared<Variant>(graph, lineage.live);
    lineage.general->novelty = "its sizes changed, and are now arguments";
    for (size_t i = 1; i < std::min(kMostSamples, lineage.fixed.size()); ++i)
      lineage.general->sizes.generalize(lineage.fixed[i]->shape, lineage.fixed[i]->offsets.sample());
  } else if (lineage.general->sizes.match(graph)) {
    return;
  }
  lineage.general->sizes.generalize(lineage.fixed.front()->shape, Offsets(graph).sample());
  outgrow(*lineage.general, "its sizes changed in a new way");
}

std::shared_ptr<Variant> VariantTable::find(const Graph& graph, const std::vector<bool>& live, const Settings& settings,
                                            bool interrupted) {
  Lineage& lineage = lineageOf(graph, live);
  size_t stored = lineage.fixed.size();
  auto sight = [&](Variant& variant) {
    ++variant.sightings;
    variant.seenBefore = std::exchange(variant.lastSeen, clock_);
  };
  ++clock_;
  sight(fixedVariantOf(graph, lineage, settings.scope));
  if (lineage.fixed.size() > stored) storedOperands_ += graph.operands.size();
  if (!wantsGeneral(graph, lineage, settings.policy, interrupted)) return lineage.fixed.front();
  generalize(graph, lineage);
  sight(*lineage.general);
  return lineage.general;
}

void VariantTable::sweep(SignatureTable::Set& kept) {
  storedOperands_ = 0;
  for (auto& [leaf, lineages] : lineages_) {
    for (Lineage& lineage : lineages) {
      if (lineage.general) {
        lineage.general->shape.signatures.clear();
        std::erase_if(lineage.fixed, [](const auto& variant) { return variant->sightings == 1; });
      }
      for (const std::shared_ptr<Variant>& variant : lineage.fixed) {
        kept.insert(variant->shape.signatures.begin(), variant->shape.signatures.end());
        storedOperands_ += variant->offsets.count();
      }
    }
  }
}

}  // namespace bide
