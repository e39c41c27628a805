#include "tracer/support/event_log.h"
#include "runtime/base/mutex.h"

#include <absl/container/flat_hash_map.h>

namespace bide {
namespace {

/// Past this, new events are summed by kind alone.
constexpr size_t kMostEntries = 4096;

struct Journal {
  Mutex mutex;
  absl::flat_hash_map<std::tuple<EventKind, std::string, const std::string*, int>, size_t> places
      ABSL_GUARDED_BY(mutex);
  std::vector<JournalEntry> entries ABSL_GUARDED_BY(mutex);
};

Journal& journal() {
  static auto* const kInstance = new Journal;
  return *kInstance;
}

}  // namespace

std::string Cause::str() const { return op != nullptr ? op->name + " " + reason : reason; }

JournalEvent::JournalEvent(EventKind kind, std::string cause, SourceLine source)
    : entry_{kind, std::move(cause), source} {}

JournalEvent::~JournalEvent() {
  std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
  Journal& all = journal();
  MutexLock lock(all.mutex);
  auto key = [&] { return std::tuple(entry_.kind, entry_.cause, entry_.source.file, entry_.source.line); };
  if (all.entries.size() >= kMostEntries && !all.places.contains(key())) entry_ = {entry_.kind, "other causes"};
  auto [place, isNew] = all.places.try_emplace(key(), all.entries.size());
  if (isNew) all.entries.push_back(std::move(entry_));
  all.entries[place->second].count += 1;
  all.entries[place->second].seconds += elapsed.count();
}

std::vector<JournalEntry> readJournal() {
  Journal& all = journal();
  MutexLock lock(all.mutex);
  return all.entries;
}

void clearJournal() {
  Journal& all = journal();
  MutexLock lock(all.mutex);
  all.places.clear();
  all.entries.clear();
}

}  // namespace bide
