// Makes up for the events that C++ code records unseen, such as autograd's between its streams.
//
// Such an event misses the work that is pending then. So when a thread turns up on another stream, that stream waits
// for the one before. A change that the frontend announces needs no wait, since the frontend guards its own events.
#pragma once

#include <c10/core/Stream.h>

#include <deque>

#include "runtime/base/thread_mode.h"

namespace bide {

class StreamOrder {
 public:
  /// Whether `enter` would change nothing.
  bool isCurrent(c10::Stream stream) const { return !uses_.empty() && uses_.back() == Use{currentThread(), stream}; }
  /// Notes that this thread works on a stream. What is pending on other streams must have been launched.
  void enter(c10::Stream stream);
  /// Whether this thread has worked on a stream that is not its current one any more.
  bool hasLeftStream() const;
  /// Makes this thread's current streams wait for those, whose work must have been launched, and forgets them.
  void settle();

 private:
  struct Use {
    bool operator==(const Use&) const = default;

    ThreadId thread;
    c10::Stream stream;
  };

  std::deque<Use> uses_;
};

}  // namespace bide
