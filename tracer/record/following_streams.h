// The streams that have waited for an event whose work is still pending. Their waits are made after the flush.
#pragma once

#include <c10/core/Stream.h>

#include <optional>
#include <vector>

namespace bide {

class FollowingStreams {
 public:
  bool empty() const { return followers_.empty(); }
  /// Notes that a stream comes after the ops before a position of the tracer.
  void add(c10::Stream stream, int64_t position);
  /// The latest such position.
  std::optional<int64_t> positionOf(c10::Stream stream) const;
  /// Makes each wait for the stream on which those ops have now been launched, and forgets them.
  void release(c10::Stream launched);

 private:
  struct Follower {
    c10::Stream stream;
    int64_t position;
  };

  std::vector<Follower> followers_;
};

}  // namespace bide
