// Work that is described once, and then launched whole any number of times: a CUDA graph, or the simulator's stand-in.
#pragma once

#include <functional>

#include "runtime/cuda/driver.h"

namespace bide::gpu {

/// Its nodes run in the order in which they are added. Any method throws if the device refuses.
class DeviceGraph {
 public:
  struct Launch {
    const compiler::Kernel* kernel;
    const Function* function;
    int64_t blocks;
    int count;
    std::vector<int64_t> words;
    bool operator==(const Launch&) const = default;
  };
  struct Copy {
    void* to;
    const void* from;
    int64_t bytes;
    bool operator==(const Copy&) const = default;
  };
  /// Stands for a launch or a copy of the graph.
  using Node = void*;
  using Action = std::function<void()>;

  virtual ~DeviceGraph() = default;

  virtual Node add(const Launch& launch) = 0;
  virtual Node add(const Copy& copy) = 0;
  /// Adds whatever a function gives to the current stream. It may be called now, or at every launch.
  virtual void add(Action call) = 0;
  /// After this nothing is added.
  virtual void instantiate() = 0;

  /// For the launches to come.
  virtual void update(Node node, const Launch& launch) = 0;
  virtual void update(Node node, const Copy& copy) = 0;
  virtual void launch(c10::Stream stream) = 0;
};

/// Captures from a stream that has no other use, which must be the current one until the graph is instantiated.
std::unique_ptr<DeviceGraph> beginCudaGraph(c10::Stream stream);
/// One that is not in PyTorch's pool, so that no one else has it. It is never destroyed.
c10::Stream createStream(c10::Device device);

}  // namespace bide::gpu
