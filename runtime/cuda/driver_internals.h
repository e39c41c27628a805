// What the files that call the CUDA driver share.
#pragma once

#include <cuda.h>

#include <c10/core/Device.h>

#include <array>
#include <cstdint>

namespace bide::gpu {

struct Function;

void* driverLibrary();
/// Throws unless the driver succeeded. `action` completes "bide tried to".
void check(CUresult status, const char* action);
CUcontext contextOf(c10::DeviceIndex device);
CUfunction handleOf(const Function& function);

/// What the driver takes for a kernel's parameters: its words, and the descriptors of its tensor maps.
class Parameters {
 public:
  Parameters(const Function& function, const void* words);
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;

  void** data() { return pointers_.data(); }

 private:
  std::array<CUtensorMap, 2> descriptors_;
  std::array<void*, 2> pointers_;
};

}  // namespace bide::gpu
