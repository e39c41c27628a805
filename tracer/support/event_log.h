// Why Bide did what it did, by cause and source line.
#pragma once

#include <chrono>
#include <vector>

#include <ATen/core/operator_name.h>
#include "tracer/support/frontend.h"

namespace bide {

struct Cause {
  std::string str() const;

  const char* reason;
  /// The op that the reason speaks of.
  const c10::OperatorName* op = nullptr;
  /// The op has to run so that it can be learned, and will not stop a graph again.
  bool learning = false;
};

enum class EventKind : uint8_t { Flush, Compile, Fallback };

struct JournalEntry {
  EventKind kind;
  std::string cause;
  SourceLine source;
  int64_t count = 0;
  double seconds = 0;
};

/// Enters an event in the journal, with the time for which this object lived.
class JournalEvent {
 public:
  JournalEvent(EventKind kind, std::string cause, SourceLine source = language().currentLine());
  ~JournalEvent();
  JournalEvent(const JournalEvent&) = delete;
  JournalEvent& operator=(const JournalEvent&) = delete;

 private:
  JournalEntry entry_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

std::vector<JournalEntry> readJournal();
void clearJournal();

}  // namespace bide
