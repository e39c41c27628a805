#include "tracer/cache/recompile_limit.h"

#include "tracer/cache/compile_policy.h"

namespace bide {
namespace {

using compile_policy::kSteadyHits;

/// A line is given up on when half of the last programs that it compiled have been abandoned.
constexpr size_t kRemembered = 32;
constexpr int kMaxAbandoned = 16;
/// A program that has run this often was worth compiling, even if its loop has ended since.
constexpr int64_t kUsefulHits = 8;
/// A graph is overdue once it has stayed away for this many of its own periods.
constexpr int64_t kOverduePeriods = 4;

/// It was hardly used, and is long overdue.
bool isAbandoned(const Specialization* specialization, int64_t now) {
  return specialization == nullptr ||
         (specialization->hitCount < kUsefulHits &&
          now - specialization->lastSeen > kOverduePeriods * (specialization->lastSeen - specialization->seenBefore));
}

}  // namespace

bool RecompileLimit::allows(const std::shared_ptr<Specialization>& specialization) {
  SourceLine source = frontend().currentLine();
  Line& line = lines_[{source.file, source.line}];
  if (specialization->hitCount >= kSteadyHits) {
    // The line has settled, so what comes next starts afresh.
    line.isOverLimit = false;
    return true;
  }
  if (line.isOverLimit) return false;
  auto abandoned = [&](const auto& earlier) { return isAbandoned(earlier.lock().get(), specialization->lastSeen); };
  if (std::ranges::count_if(line.specializations, abandoned) >= kMaxAbandoned) {
    line = {.isOverLimit = true};
    if (!warnedLines_.insert({source.file, source.line}).second) return false;
    TORCH_WARN("bide keeps compiling graphs that end at ", source.str(),
               " and do not come again. From now on they run ", "op by op, unless one comes ", kSteadyHits,
               " times. bide.explain() says how they differ.");
    return false;
  }
  line.specializations.push_back(specialization);
  if (line.specializations.size() > kRemembered) line.specializations.pop_front();
  return true;
}

}  // namespace bide
