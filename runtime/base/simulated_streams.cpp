#include "runtime/base/simulated_streams.h"

#include <cstring>
#include <deque>
#include <map>
#include <variant>

#include "runtime/base/mutex.h"

namespace bide::simulated {
namespace {

struct Copy {
  void* to;
  const void* from;
  int64_t bytes;
  int64_t launches;
};

struct Queue {
  std::deque<std::variant<Copy, Event>> tasks;
  int64_t finished = 0;
};

struct Device {
  void runUntil(Event event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    for (Queue& queue = queues[event.stream]; queue.finished < event.tasks; ++queue.finished) {
      if (const auto* copy = std::get_if<Copy>(&queue.tasks.front())) {
        std::memmove(copy->to, copy->from, copy->bytes);
      } else {
        runUntil(std::get<Event>(queue.tasks.front()));
      }
      queue.tasks.pop_front();
    }
  }

  Event endOf(StreamId stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const Queue& queue = queues[stream];
    return {stream, queue.finished + std::ssize(queue.tasks)};
  }

  Mutex mutex;
  std::map<StreamId, Queue> queues ABSL_GUARDED_BY(mutex);
};

Device& device() {
  static auto* const kInstance = new Device;
  return *kInstance;
}

constinit thread_local StreamId current = 0;

}  // namespace

StreamId currentStream() { return current; }

void setStream(StreamId stream) { current = stream; }

void copyAsync(StreamId stream, void* to, const void* from, int64_t bytes, int64_t launches) {
  Device& gpu = device();
  MutexLock lock(gpu.mutex);
  gpu.queues[stream].tasks.emplace_back(Copy{to, from, bytes, launches});
}

Event record(StreamId stream) {
  Device& gpu = device();
  MutexLock lock(gpu.mutex);
  return gpu.endOf(stream);
}

void wait(StreamId stream, Event event) {
  Device& gpu = device();
  MutexLock lock(gpu.mutex);
  gpu.queues[stream].tasks.emplace_back(event);
}

bool query(Event event) {
  Device& gpu = device();
  MutexLock lock(gpu.mutex);
  return gpu.queues[event.stream].finished >= event.tasks;
}

void synchronize(Event event) {
  Device& gpu = device();
  MutexLock lock(gpu.mutex);
  gpu.runUntil(event);
}

void beginLaunch(StreamId stream) {
  Device& gpu = device();
  MutexLock lock(gpu.mutex);
  gpu.runUntil(gpu.endOf(stream));
  for (auto& [other, queue] : gpu.queues) {
    Event due{other, 0};
    int64_t position = queue.finished;
    for (auto& task : queue.tasks) {
      ++position;
      if (auto* copy = std::get_if<Copy>(&task); copy != nullptr && copy->launches-- == 0) due.tasks = position;
    }
    gpu.runUntil(due);
  }
}

}  // namespace bide::simulated
