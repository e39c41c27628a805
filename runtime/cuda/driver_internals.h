// What the files that call the CUDA driver share.
#pragma once

#include <cuda.h>

#include <c10/core/Device.h>

namespace bide::gpu {

struct Function;

void* driverLibrary();
/// Throws unless the driver succeeded. `action` completes "bide tried to".
void check(CUresult status, const char* action);
CUcontext contextOf(c10::DeviceIndex device);
CUfunction handleOf(const Function& function);

}  // namespace bide::gpu
