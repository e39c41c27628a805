#include "tracer/runaway_guard.h"

namespace bide {
namespace {

constexpr size_t kRemembered = 32;
constexpr int kMostAbandoned = 16;
/// A program that has run this often was worth compiling.
constexpr int64_t kUsefulSightings = 32;

/// It was hardly used, and is long overdue.
bool isAbandoned(const Variant* variant, int64_t now) {
  return variant == nullptr || (variant->sightings < kUsefulSightings &&
                                now - variant->lastSeen > 4 * (variant->lastSeen - variant->seenBefore));
}

}  // namespace

bool RunawayGuard::allows(const std::shared_ptr<Variant>& variant) {
  if (variant->sightings >= kUsefulSightings) return true;
  SourceLine source = language().currentLine();
  Line& line = lines_[{source.file, source.line}];
  if (line.ranAway) return false;
  auto abandoned = [&](const auto& earlier) { return isAbandoned(earlier.lock().get(), variant->lastSeen); };
  if (std::ranges::count_if(line.variants, abandoned) >= kMostAbandoned) {
    line = {.ranAway = true};
    TORCH_WARN("bide keeps compiling graphs that end at ", source.str(),
               " and do not come again. From now on they run ", "op by op, unless one comes ", kUsefulSightings,
               " times. bide.explain() says how they differ.");
    return false;
  }
  line.variants.push_back(variant);
  if (line.variants.size() > kRemembered) line.variants.pop_front();
  return true;
}

}  // namespace bide
