#include "tracer/variant_table.h"

namespace bide {
namespace {

constexpr size_t kMostLineagesOfPath = 16;
constexpr size_t kMostShapesOfLineage = 16;
constexpr size_t kMostStoredOperands = 2'000'000;
constexpr int kMostCompilesOfVariant = 8;
constexpr size_t kMostSamples = 4;

/// Kernels for fixed sizes are faster, which repays a compile if one heavy shape comes again and again.
bool deservesOwnProgram(const Graph& graph, const Variant& variant, int64_t sightingsOfPath) {
  constexpr double kHeavy = 16 << 20;
  return variant.sightings >= std::max<int64_t>(4, std::ssize(graph.nodes) / 16) &&
         variant.sightings * 4 > sightingsOfPath - variant.firstSeen && bytesMovedBy(graph) >= kHeavy;
}

void outgrow(Variant& variant, const char* novelty) {
  variant.program.reset();
  variant.hopeless |= variant.compiles >= kMostCompilesOfVariant;
  if (variant.compiles != 0) variant.novelty = novelty;
}

}  // namespace

double bytesMovedBy(const Graph& graph) {
  double bytes = 0;
  for (const Graph::Node& node : graph.nodes) {
    if (!node.signature().op->library) bytes += static_cast<double>(node.signature().bytesMoved);
  }
  return bytes;
}

int sightingsToCompile(const Graph& graph) {
  constexpr size_t kManyNodes = 8;
  constexpr double kManyBytes = 1 << 20;
  return graph.nodes.size() >= kManyNodes || bytesMovedBy(graph) >= kManyBytes ? 2 : 3;
}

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
  if (lineage.general) return !lineage.general->hopeless && !deservesOwnProgram(graph, fixed, lineage.sightings);
  if (fixed.sightings > 1 || lineage.fixed.size() < 2) return false;
  if (policy == Policy::Always) return lineage.shapesInScope >= 2 || lineage.shapes >= 4;
  // The layers of a network pass such fragments by while their ops are learned.
  constexpr int kShapesOfFragment = 32;
  if (interrupted) return graph.nodes.size() >= 2 && lineage.shapes >= kShapesOfFragment;
  // A loop that has its program is not held up for one short batch.
  bool isServed = std::ranges::any_of(lineage.fixed, &Variant::compiles);
  return graph.nodes.size() >= 2 && lineage.shapes >= (isServed ? 3 : sightingsToCompile(graph));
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
