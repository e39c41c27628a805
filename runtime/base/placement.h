// Decides where the allocations of an eager kernel go, since most of ATen's kernels take no memory from their caller.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/SmallVector.h>

#include <span>
#include <vector>

namespace bide {

/// While it lives, it serves this thread's requests to a device's allocator.
class Placement {
 public:
  struct Place {
    int64_t bytes;
    /// If null, the memory is the allocator's.
    void* address = nullptr;
  };
  /// What becomes of the allocator's own memory.
  enum class Rest : uint8_t {
    Untouched,
    /// It is listed in `requests`.
    Watched,
    /// It is listed, and stays allocated when the kernel frees it.
    Held,
  };
  struct Request {
    int64_t bytes;
    void* address;
    bool isPlaced;
    bool isFreed = false;
    c10::DataPtr memory;
  };

  /// The places are handed out in order, each to the next request of its size.
  Placement(c10::DeviceType type, std::span<const Place> places, Rest rest);
  ~Placement();
  Placement(const Placement&) = delete;
  Placement& operator=(const Placement&) = delete;

  /// No more of them are handed out.
  void withdrawPlaces() { places_ = {}; }
  std::span<Request> requests() { return requests_; }
  /// The request in use at this address, or null.
  Request* find(const void* address);

  /// Counts the times that a library has freed memory which it got under a placement, and kept past its end.
  static int64_t keptMemoryFreed();

 private:
  static c10::DataPtr allocate(c10::Allocator* allocator, size_t bytes);
  static c10::DeleterFnPtr rawDeleter(const c10::Allocator* allocator);
  static void release(void* address);

  c10::Allocator* allocator_;
  c10::Device device_;
  std::span<const Place> places_;
  Rest rest_;
  c10::SmallVector<Request, 4> requests_;
};

}  // namespace bide
