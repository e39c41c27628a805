// Notices a program that reads a value after every op. It has nothing to fuse, so its ops had better run at once.
#pragma once

#include <cstdint>
#include <utility>

namespace bide {

class ReadRhythm {
 public:
  void noteFlush(size_t nodes) { loneOps_ = nodes == 1 ? loneOps_ + 1 : 0; }
  void noteRead() { awaitsRead_ = false; }
  /// For the first op of a graph. A second op with no read between ends the rhythm.
  bool runsAtOnce() {
    if (loneOps_ >= kEnough && std::exchange(awaitsRead_, true)) *this = {};
    return loneOps_ >= kEnough;
  }

 private:
  static constexpr int64_t kEnough = 32;

  int64_t loneOps_ = 0;
  bool awaitsRead_ = false;
};

}  // namespace bide
