// Errors that show only when a graph runs. Each is raised once, on the thread whose op caused it.
//
// Eager would have stopped at that op, so the thread's later updates in place are not applied. What was to be computed
// from the op is poisoned: it loses its memory and cannot be read or, if it is a gradient, becomes zero.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <exception>
#include <list>

#include "runtime/run.h"
#include "tracer/graph/graph.h"

namespace bide {

/// The error for a node whose index is out of range.
std::exception_ptr badIndexError(const Graph::Node& node);

class DeferredErrors {
 public:
  /// A thread that has an error already gets no second one.
  void add(std::exception_ptr error, const Graph& graph, int node);
  /// Notes those of the `buffers` that are live, for `discardPoisoned`.
  void poison(const Graph& graph, const std::vector<bool>& buffers);
  /// Looks after the flags of a program that a GPU is running.
  void watch(const Graph& graph, const Program& program, ErrorFlags flags);

  bool empty() const { return errors_.empty() && watches_.empty(); }
  bool hasErrors() const { return !errors_.empty(); }
  bool hasFailed(ThreadId thread) const;
  bool isPoisoned(const c10::StorageImpl* storage) const;

  // These find the checks that have failed. `pending` is the graph that has yet to run.
  void poll(const Graph& pending);
  /// Waits for the checks that the storage's contents depend on.
  void awaitChecksOf(const c10::StorageImpl* storage, const Graph& pending);
  /// Waits for those that the graph's inputs depend on or, if it updates inputs, for any that should stop it.
  void awaitChecksBefore(const Graph& pending, const std::vector<bool>& live);
  void awaitAll(const Graph& pending);
  /// Waits for all checks, and says whether nothing has failed. A failure is left for the functions above to find.
  bool isSureToBeSound();

  /// Whether something has been found since `discardPoisoned`. The pending graph must then be flushed before that.
  bool isUnsettled() const { return unsettled_; }
  void discardPoisoned() BIDE_NEEDS_LOCK;

  /// Raises this thread's error, if it has one.
  void raise() BIDE_NEEDS_LOCK;
  /// Warns of the errors that no thread will get any more.
  void abandon();

 private:
  struct Error {
    std::exception_ptr exception;
    ThreadId thread;
    /// Of the node after which the thread's updates were not applied.
    int64_t position;
  };

  struct Result {
    WeakStorage storage;
    c10::Stream stream;
    bool isGradient;
    /// A bit for each check, modulo 64, that it depends on.
    uint64_t checks = 0;
  };

  struct Watch {
    struct Check {
      const OpInfo* op;
      SourceLine source;
      ThreadId thread;
      int64_t position;
      bool isAwaited;
    };

    ErrorFlags flags;
    std::vector<Check> checks;
    /// Those that depend on an awaited check. Empty once these have passed.
    absl::flat_hash_map<const c10::StorageImpl*, Result> results;
    std::optional<c10::Event> done;
    bool isUndecided = false;
  };

  void add(Error error);
  static void decide(Watch& watch);

  std::list<Error> errors_;
  std::list<Watch> watches_;
  absl::flat_hash_map<const c10::StorageImpl*, Result> poisoned_;
  bool unsettled_ = false;
};

}  // namespace bide
