// Which backward passes have come before, and whether replaying one is worth another try.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <vector>

namespace bide {

/// What has become of the passes of one structure.
struct BackwardHistory {
  /// Counts a pass, and says whether to try to replay it.
  bool notePass();

  /// A pass's tasks have the region numbers from here on.
  int64_t firstRegion;
  int64_t hitCount = 0;
  /// Since a pass was last replayed, for the most part.
  int64_t attempts = 0;
};

class BackwardHistories {
 public:
  std::shared_ptr<BackwardHistory> find(std::vector<int64_t> structure, size_t tasks);
  void clear();

 private:
  absl::flat_hash_map<std::vector<int64_t>, std::shared_ptr<BackwardHistory>> histories_;
  size_t storedWords_ = 0;
  /// torch.compile's regions count up from zero. It is never reset, since a pass may outlive `clear`.
  int64_t lowestRegion_ = 0;
};

}  // namespace bide
