// Notices a loop that keeps compiling programs and hardly uses them.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <deque>

#include "tracer/cache/specialization.h"

namespace bide {

class RecompileLimit {
 public:
  /// Whether a specialization that is flushed at the user's current line may be compiled. Warns once for each line.
  bool allows(const std::shared_ptr<Specialization>& specialization);

 private:
  struct Line {
    /// The latest that were compiled.
    std::deque<std::weak_ptr<const Specialization>> specializations;
    bool isOverLimit = false;
  };

  absl::flat_hash_map<std::pair<const std::string*, int>, Line> lines_;
  absl::flat_hash_set<std::pair<const std::string*, int>> warnedLines_;
};

}  // namespace bide
