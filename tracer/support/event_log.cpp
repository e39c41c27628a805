#include "tracer/support/event_log.h"
#include "runtime/base/mutex.h"

#include <absl/container/flat_hash_map.h>

namespace bide {
namespace {

/// Past this, new events are summed by kind alone.
constexpr size_t kMaxEntries = 4096;

struct EventLog {
  Mutex mutex;
  absl::flat_hash_map<std::tuple<EventKind, std::string, const std::string*, int>, size_t> indices
      ABSL_GUARDED_BY(mutex);
  std::vector<EventLogEntry> entries ABSL_GUARDED_BY(mutex);
};

EventLog& eventLog() {
  static auto* const kInstance = new EventLog;
  return *kInstance;
}

}  // namespace

std::string Cause::str() const { return op != nullptr ? op->name + " " + reason : reason; }

TimedEvent::TimedEvent(EventKind kind, std::string cause, SourceLine source) : entry_{kind, std::move(cause), source} {}

TimedEvent::~TimedEvent() {
  std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
  EventLog& all = eventLog();
  MutexLock lock(all.mutex);
  auto key = [&] { return std::tuple(entry_.kind, entry_.cause, entry_.source.file, entry_.source.line); };
  if (all.entries.size() >= kMaxEntries && !all.indices.contains(key())) entry_ = {entry_.kind, "other causes"};
  auto [index, isNew] = all.indices.try_emplace(key(), all.entries.size());
  if (isNew) all.entries.push_back(std::move(entry_));
  all.entries[index->second].count += 1;
  all.entries[index->second].seconds += elapsed.count();
}

std::vector<EventLogEntry> readEventLog() {
  EventLog& all = eventLog();
  MutexLock lock(all.mutex);
  return all.entries;
}

void clearEventLog() {
  EventLog& all = eventLog();
  MutexLock lock(all.mutex);
  all.indices.clear();
  all.entries.clear();
}

}  // namespace bide
