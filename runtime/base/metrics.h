// What Bide has done since the counts were last reset.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>

namespace bide {

enum class Metric : uint8_t {
  RecordedOps,
  ReusedNodes,
  Flushes,
  Compiles,
  KernelsCompiled,
  KernelLaunches,
  LibraryCalls,
  DiskCacheHits,
  HostOps,
  ReplayedOps,
  GraphCaptures,
  GraphLaunches,
  GraphSteps,
  WaitsSkipped,
  CapturedCalls,
  ReplayedCalls,
  ReusedHistories,
  OpsAhead,
};

using Counter = std::atomic<int64_t>;

Counter& counterOf(Metric metric);
/// The count of an op's runs by its eager kernel. The reference stays valid.
Counter& fallbackCounter(const std::string& op);
inline void count(Counter& counter, int64_t amount = 1) { counter.fetch_add(amount, std::memory_order_relaxed); }
inline void count(Metric metric, int64_t amount = 1) { count(counterOf(metric), amount); }

/// The most memory that one run of a program has had allocated at one time.
Counter& mostPlannedBytes();

struct Metrics {
  std::map<std::string, int64_t> totals;
  std::map<std::string, int64_t> fallbacks;
};

Metrics readMetrics();
void resetMetrics();

}  // namespace bide
