// Work for a stream that can be taken forward a little at a time, by one thread after another.
#pragma once

#include <c10/core/Stream.h>

#include <utility>

namespace bide {

class Steps {
 public:
  Steps() = default;
  virtual ~Steps() = default;
  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;

  /// Takes the steps before `end`. The stream must be the current one.
  virtual void advance(size_t end, c10::Stream stream) = 0;
  virtual size_t stepsTaken() const = 0;
  /// The steps that are launched together with this one. It is fastest to stop only between such ranges.
  virtual std::pair<size_t, size_t> rangeOf(size_t step) const = 0;
  /// Whether a step in the range that comes next must be taken by the thread that runs the user's code.
  virtual bool touchesGlobalState(size_t step) const = 0;
};

}  // namespace bide
