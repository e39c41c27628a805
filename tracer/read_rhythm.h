// Notices a program that reads a value after every op. It has nothing to fuse, so its ops had better run at once.
#pragma once

#include <cstdint>

namespace bide {

class ReadRhythm {
 public:
  void noteFlush(size_t nodes) { loneOps_ = nodes == 1 ? loneOps_ + 1 : 0; }
  void noteRead() { awaitsRead_ = false; }
  void noteOp() { awaitsRead_ = true; }
  /// For the first op of a graph. A second op with no read between ends the rhythm.
  bool runsAtOnce() {
    if (loneOps_ >= kEnough && awaitsRead_) *this = {};
    return loneOps_ >= kEnough;
  }

 private:
  static constexpr int64_t kEnough = 32;

  int64_t loneOps_ = 0;
  bool awaitsRead_ = false;
};

}  // namespace bide
