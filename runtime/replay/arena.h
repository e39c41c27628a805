// The memory for the temporaries of one stream's programs, at an address that stays the same from run to run.
//
// A run borrows it from PyTorch's allocator in the name of a stream that has no other use. The allocator then keeps
// the block for the next run, of any program, and gives it back to the driver when it is short or is told to.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

namespace bide {

class Arena {
 public:
  static Arena& of(c10::Stream stream);
  /// False with an allocator that does not keep blocks by stream.
  static bool isAvailable(c10::Device device);
  /// Whether the most that has been allocated so far, and this much more, would leave room to spare.
  static bool hasRoomFor(c10::Device device, int64_t bytes);

  /// Frees the blocks in which a program's temporaries lay before it had a layout of this size.
  void prepare(int64_t bytes);
  /// Null if it is lent already, or if memory is short.
  void* borrow(int64_t bytes);
  void giveBack();

  c10::Stream stream() const { return stream_; }
  /// For capturing the graphs that will be launched on `stream`.
  c10::Stream captureStream() const { return captureStream_; }

 private:
  explicit Arena(c10::Stream stream);

  c10::Stream stream_;
  c10::Stream owner_;
  c10::Stream captureStream_;
  c10::DataPtr memory_;
  int64_t largest_ = 0;
  std::atomic<bool> isLent_ = false;
};

}  // namespace bide
