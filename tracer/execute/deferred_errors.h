// Errors that show only when a graph runs. Each is raised once, when a tensor that it has poisoned is read.
#pragma once

#include <c10/core/Event.h>

#include <list>

#include "runtime/run.h"
#include "tracer/graph/graph.h"

namespace bide {

class DeferredErrors {
 public:
  void add(std::exception_ptr error, std::vector<WeakStorage> poisoned);
  /// A node's error poisons what depends on the node.
  void add(std::exception_ptr error, const Graph& graph, int node);
  void addBadIndex(const Graph& graph, int node);
  /// Looks after the flags of a graph that has been launched. `nodes` has the node of each check.
  void watch(const Graph& graph, ErrorFlags flags, std::span<const int> nodes);
  /// Says that later work may have read the results of the graphs being watched.
  void noteUse();

  bool empty() const { return errors_.empty() && watches_.empty(); }
  bool hasErrors() const { return !errors_.empty(); }
  void raiseFor(const c10::StorageImpl* storage);
  /// Raises an error that is not a bad index.
  void raiseFailures();
  /// Waits for all checks, and raises any error that has poisoned a tensor that still exists.
  void raiseAll();

 private:
  struct Error {
    std::exception_ptr exception;
    std::vector<WeakStorage> poisoned;
    bool badIndex;
    /// Its results were used before it was known, so any tensor may be poisoned.
    bool spread = false;
  };
  struct Watch {
    struct Check {
      const OpInfo* op;
      SourceLine source;
    };

    ErrorFlags flags;
    std::vector<Check> checks;
    /// With a bit for each check, modulo 64, that the storage depends on.
    std::vector<std::pair<WeakStorage, uint64_t>> results;
    std::optional<c10::Event> done;
    bool used = false;
  };

  void collect(bool wait);
  void raiseIf(c10::function_ref<bool(const Error&)> matches);

  std::list<Error> errors_;
  std::list<Watch> watches_;
};

}  // namespace bide
