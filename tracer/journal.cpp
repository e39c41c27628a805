#include "tracer/journal.h"

#include <mutex>

namespace bide {
namespace {

/// Past this, new events are summed by kind alone.
constexpr size_t kMostEntries = 4096;

struct Journal {
  std::mutex mutex;
  absl::flat_hash_map<std::tuple<EventKind, std::string, const std::string*, int>, size_t> places;
  std::vector<JournalEntry> entries;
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
  std::scoped_lock lock(all.mutex);
  auto key = [&] { return std::tuple(entry_.kind, entry_.cause, entry_.source.file, entry_.source.line); };
  if (all.entries.size() >= kMostEntries && !all.places.contains(key())) entry_ = {entry_.kind, "other causes"};
  auto [place, isNew] = all.places.try_emplace(key(), all.entries.size());
  if (isNew) all.entries.push_back(std::move(entry_));
  all.entries[place->second].count += 1;
  all.entries[place->second].seconds += elapsed.count();
}

std::vector<JournalEntry> readJournal() {
  std::scoped_lock lock(journal().mutex);
  return journal().entries;
}

void clearJournal() {
  std::scoped_lock lock(journal().mutex);
  journal().places.clear();
  journal().entries.clear();
}

}  // namespace bide
