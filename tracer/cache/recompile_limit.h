// Notices a loop that keeps compiling programs and hardly uses them.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>

#include "tracer/cache/specialization.h"

namespace bide {

class RunawayGuard {
 public:
  /// Whether a variant that is flushed at the user's current line may be compiled. Warns once for each line.
  bool allows(const std::shared_ptr<Variant>& variant);

 private:
  struct Line {
    /// The latest that were compiled.
    std::deque<std::weak_ptr<const Variant>> variants;
    bool ranAway = false;
  };

  absl::flat_hash_map<std::pair<const std::string*, int>, Line> lines_;
};

}  // namespace bide
