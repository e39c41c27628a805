// Loads and launches generated kernels through the CUDA driver.
#pragma once

#include <c10/core/Stream.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "codegen/interface.h"

namespace bide::gpu {

/// The one that was installed with PyTorch, or nothing.
std::string findPtxas();
compiler::Target describe(c10::DeviceIndex device);
int64_t totalMemory(c10::DeviceIndex device);

/// A kernel in a device's context.
struct Function;

/// Loads those that are not loaded yet.
std::vector<std::shared_ptr<Function>> load(std::span<const compiler::Kernel* const> kernels, c10::DeviceIndex device);

/// False while the user has made a context current that is not PyTorch's, such as a green context.
bool isInPrimaryContext();

/// In a context of the user's, switches to the primary one, and at its end waits for the stream and switches back.
class PrimaryContextGuard {
 public:
  explicit PrimaryContextGuard(c10::Stream stream);
  ~PrimaryContextGuard();
  PrimaryContextGuard(const PrimaryContextGuard&) = delete;
  PrimaryContextGuard& operator=(const PrimaryContextGuard&) = delete;

 private:
  std::optional<c10::Stream> switchedFor_;
};

/// Work for one stream. Making one makes the device's context this thread's.
class Queue {
 public:
  explicit Queue(c10::Stream stream);
  void* stream() const { return stream_; }
  c10::DeviceIndex device() const { return device_; }
  /// For a kernel with one parameter. One that waits for its predecessor itself may start before that has ended.
  void launch(const Function& function, int64_t blocks, int count, int threads, void* parameters,
              bool mayOverlap = true) const;
  void copy(void* to, const void* from, int64_t bytes) const;

 private:
  void* stream_;
  c10::DeviceIndex device_;
};

}  // namespace bide::gpu
