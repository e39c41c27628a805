#include "runtime/base/metrics.h"

#include <array>
#include "runtime/base/mutex.h"

namespace bide {
namespace {

/// In the order of Metric.
constexpr std::array kNames{
    "recorded_ops",  "reused_nodes",    "flushes",        "compiles",       "kernels_compiled", "kernel_launches",
    "library_calls", "disk_cache_hits", "host_ops",       "replayed_ops",   "graph_captures",   "graph_launches",
    "graph_steps",   "waits_skipped",   "captured_calls", "replayed_calls", "reused_histories", "ops_ahead"};

struct Counters {
  /// The recording thread and the launching one count different things at the same time.
  struct alignas(64) Total : Counter {};

  std::array<Total, kNames.size()> totals{};
  Mutex mutex;
  std::map<std::string, Counter> fallbacks ABSL_GUARDED_BY(mutex);
};

Counters& counters() {
  static auto* const kInstance = new Counters;
  return *kInstance;
}

}  // namespace

Counter& counterOf(Metric metric) { return counters().totals[static_cast<size_t>(metric)]; }

Counter& fallbackCounter(const std::string& op) {
  Counters& all = counters();
  MutexLock lock(all.mutex);
  return all.fallbacks[op];
}

Metrics readMetrics() {
  Metrics metrics;
  for (size_t i = 0; i < kNames.size(); ++i) metrics.totals[kNames[i]] = counters().totals[i];
  Counters& all = counters();
  MutexLock lock(all.mutex);
  for (const auto& [op, counter] : all.fallbacks) {
    if (counter != 0) metrics.fallbacks[op] = counter;
  }
  return metrics;
}

Counter& mostPlannedBytes() {
  static Counter bytes;
  return bytes;
}

void resetMetrics() {
  mostPlannedBytes() = 0;
  for (Counter& counter : counters().totals) counter = 0;
  Counters& all = counters();
  MutexLock lock(all.mutex);
  for (auto& [op, counter] : all.fallbacks) counter = 0;
}

}  // namespace bide
