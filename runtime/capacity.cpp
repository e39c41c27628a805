#include "runtime/capacity.h"

#include <unistd.h>

#include "runtime/cuda/driver.h"

namespace bide {

int64_t capacityOf(c10::Device device) {
  return device.is_cuda() ? gpu::totalMemory(device.index()) : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

bool couldFit(int64_t bytes, c10::Device device) {
  constexpr int64_t kSurelyFits = int64_t{1} << 30;
  return bytes <= kSurelyFits || bytes < capacityOf(device);
}

}  // namespace bide
