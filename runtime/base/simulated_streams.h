// Streams and events for the simulator, so that faults of ordering show with no GPU.
//
// A test queues copies that stand for other people's work. Each lands as late as the streams' order allows, or after a
// given number of Bide's launches. Bide's own work runs when it is launched, after what its stream has queued.
#pragma once

#include <cstdint>

namespace bide::simulated {

using StreamId = int64_t;

/// All that a stream had been given when the event was recorded.
struct Event {
  StreamId stream;
  int64_t tasks;
};

/// Of this thread. It starts as zero.
StreamId currentStream();
void setStream(StreamId stream);

/// The copy reads and writes when it lands. A negative `launches` leaves that until something waits for it.
void copyAsync(StreamId stream, void* to, const void* from, int64_t bytes, int64_t launches);
Event record(StreamId stream);
void wait(StreamId stream, Event event);
bool query(Event event);
void synchronize(Event event);

/// Called before each piece of Bide's own work.
void beginLaunch(StreamId stream);

}  // namespace bide::simulated
