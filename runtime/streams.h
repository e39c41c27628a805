// Streams of CUDA, or of the simulator on the CPU.
#pragma once

#include <c10/core/Event.h>

#include <memory>

namespace bide {

c10::Stream currentStream(c10::Device device);

/// Makes what `later` is given from now on wait for what `earlier` has been given.
void orderAfter(c10::Stream earlier, c10::Stream later);

/// After all that the stream has been given. Null on the CPU, where that is done.
std::shared_ptr<c10::Event> recordEvent(c10::Stream stream);
/// A stream of Bide's own on a GPU, for copying a value to the host past the work that is queued.
c10::Stream readingStream(c10::Device device);

}  // namespace bide
