// Which backward passes have come before, and whether replaying one is worth another try.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <span>
#include <vector>

namespace bide {

/// What has become of the passes of one structure.
struct BackwardHistory {
  /// Counts a pass, and says whether to try to replay it.
  bool notePass();
  /// Notes a segment that was not replayed, with a hash of what each of its tasks had saved. The few that keep
  /// changing, as one with a changing number does, are set apart so that the others can be replayed.
  void noteMiss(size_t begin, std::span<const size_t> hashes);
  /// Notes a task that has done what a replay would leave out, such as an eager op.
  void noteInterruption(size_t task);

  struct Task {
    /// Zero if it is not known.
    size_t hash = 0;
    uint8_t changes = 0;
    /// It is never part of a region.
    bool isApart = false;
  };

  /// A pass's tasks have the region numbers from here on.
  int64_t firstRegion;
  std::vector<Task> tasks;
  bool hasPackedTensors = false;
  int64_t hitCount = 0;
  /// Since a pass was last replayed, for the most part.
  int64_t attempts = 0;
  /// How many more tasks of the last pass were replayed than were tried in vain.
  int64_t balance = 0;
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
