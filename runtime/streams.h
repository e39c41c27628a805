// Streams of CUDA, or of the simulator on the CPU.
#pragma once

#include <c10/core/Stream.h>

namespace bide {

c10::Stream currentStream(c10::Device device);

/// Makes what `later` is given from now on wait for what `earlier` has been given.
void orderAfter(c10::Stream earlier, c10::Stream later);

}  // namespace bide
