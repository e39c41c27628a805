#include "tracer/cache/recompile_limit.h"

#include "tracer/cache/compile_policy.h"

namespace bide {
namespace {

using compile_policy::kSteadySightings;

/// A line is given up on when half of the last programs that it compiled have been abandoned.
constexpr size_t kRemembered = 32;
constexpr int kMostAbandoned = 16;
/// A graph is overdue once it has stayed away for this many of its own periods.
constexpr int64_t kOverduePeriods = 4;

/// It was hardly used, and is long overdue.
bool isAbandoned(const Variant* variant, int64_t now) {
  return variant == nullptr || (variant->sightings < kSteadySightings &&
                                now - variant->lastSeen > kOverduePeriods * (variant->lastSeen - variant->seenBefore));
}

}  // namespace

bool RunawayGuard::allows(const std::shared_ptr<Variant>& variant) {
  if (variant->sightings >= kSteadySightings) return true;
  SourceLine source = language().currentLine();
  Line& line = lines_[{source.file, source.line}];
  if (line.ranAway) return false;
  auto abandoned = [&](const auto& earlier) { return isAbandoned(earlier.lock().get(), variant->lastSeen); };
  if (std::ranges::count_if(line.variants, abandoned) >= kMostAbandoned) {
    line = {.ranAway = true};
    TORCH_WARN("bide keeps compiling graphs that end at ", source.str(),
               " and do not come again. From now on they run ", "op by op, unless one comes ", kSteadySightings,
               " times. bide.explain() says how they differ.");
    return false;
  }
  line.variants.push_back(variant);
  if (line.variants.size() > kRemembered) line.variants.pop_front();
  return true;
}

}  // namespace bide
