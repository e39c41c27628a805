#include "runtime/cuda/device_graph.h"

#include <absl/container/flat_hash_set.h>

#include <bit>

#include "runtime/cuda/driver_internals.h"
#include "runtime/cuda/shared_library.h"

namespace bide::gpu {
namespace {

/// Apart from the rest of the driver, so that one that is too old for these loses only graphs.
struct GraphDriver {
  void* library = driverLibrary();
  BIDE_IMPORT(library, cuStreamCreate);
  BIDE_IMPORT(library, cuStreamBeginCapture);
  BIDE_IMPORT(library, cuStreamEndCapture);
  BIDE_IMPORT(library, cuStreamGetCaptureInfo_v3);
  BIDE_IMPORT(library, cuGraphGetNodes);
  BIDE_IMPORT(library, cuGraphNodeGetType);
  BIDE_IMPORT(library, cuGraphMemcpyNodeGetParams);
  BIDE_IMPORT(library, cuGraphInstantiateWithFlags);
  BIDE_IMPORT(library, cuGraphExecKernelNodeSetParams);
  BIDE_IMPORT(library, cuGraphExecMemcpyNodeSetParams);
  BIDE_IMPORT(library, cuGraphLaunch);
  BIDE_IMPORT(library, cuGraphExecDestroy);
  BIDE_IMPORT(library, cuGraphDestroy);
};

const GraphDriver& driver() {
  static const GraphDriver kDriver;
  return kDriver;
}

CUgraphNodeType typeOf(CUgraphNode node) {
  CUgraphNodeType type{};
  check(driver().cuGraphNodeGetType(node, &type), "inspect a graph");
  return type;
}

/// The others would use the host's memory or objects as they were at the capture.
bool canBeReplayed(CUgraphNode node) {
  CUgraphNodeType type = typeOf(node);
  if (type != CU_GRAPH_NODE_TYPE_MEMCPY)
    return type == CU_GRAPH_NODE_TYPE_KERNEL || type == CU_GRAPH_NODE_TYPE_MEMSET || type == CU_GRAPH_NODE_TYPE_EMPTY;
  CUDA_MEMCPY3D copy{};
  check(driver().cuGraphMemcpyNodeGetParams(node, &copy), "inspect a graph");
  return copy.srcMemoryType == CU_MEMORYTYPE_DEVICE && copy.dstMemoryType == CU_MEMORYTYPE_DEVICE;
}

class CudaGraph final : public DeviceGraph {
 public:
  explicit CudaGraph(c10::Stream stream) : queue_(stream), stream_(static_cast<CUstream>(queue_.stream())) {
    // In the other modes, an allocation or an event's query would fail, here or in other threads.
    check(driver().cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_RELAXED), "begin a capture");
  }

  ~CudaGraph() override {
    if (isCapturing_) driver().cuStreamEndCapture(stream_, &graph_);
    if (executable_ != nullptr) driver().cuGraphExecDestroy(executable_);
    if (graph_ != nullptr) driver().cuGraphDestroy(graph_);
  }

  Node add(const Launch& launch) override {
    std::span<const CUgraphNode> before = inspect().last;
    bool followsKernel = before.size() == 1 && typeOf(before[0]) == CU_GRAPH_NODE_TYPE_KERNEL;
    queue_.launch(*launch.function, launch.blocks, launch.count, launch.kernel->threadsPerBlock,
                  const_cast<int64_t*>(launch.words.data()), followsKernel);
    return noteLast();
  }

  Node add(const Copy& copy) override {
    queue_.copy(copy.to, copy.from, copy.bytes);
    return noteLast();
  }

  void add(Action call) override {
    call();
    CUgraph graph = inspect().graph;
    size_t count = 0;
    check(driver().cuGraphGetNodes(graph, nullptr, &count), "inspect a graph");
    std::vector<CUgraphNode> nodes(count);
    if (count != 0) check(driver().cuGraphGetNodes(graph, nodes.data(), &count), "inspect a graph");
    for (CUgraphNode node : nodes) {
      if (seen_.insert(node).second) TORCH_CHECK(canBeReplayed(node), "it involves the host");
    }
  }

  void instantiate() override {
    isCapturing_ = false;
    seen_ = {};
    check(driver().cuStreamEndCapture(stream_, &graph_), "end a capture");
    check(driver().cuGraphInstantiateWithFlags(&executable_, graph_, 0), "instantiate a graph");
  }

  void update(Node node, const Launch& launch) override {
    Parameters arguments(*launch.function, launch.words.data());
    CUDA_KERNEL_NODE_PARAMS parameters{.func = handleOf(*launch.function),
                                       .gridDimX = static_cast<unsigned>(launch.blocks),
                                       .gridDimY = static_cast<unsigned>(launch.count),
                                       .gridDimZ = 1,
                                       .blockDimX = static_cast<unsigned>(launch.kernel->threadsPerBlock),
                                       .blockDimY = 1,
                                       .blockDimZ = 1,
                                       .sharedMemBytes = static_cast<unsigned>(launch.kernel->sharedBytes),
                                       .kernelParams = arguments.data()};
    check(driver().cuGraphExecKernelNodeSetParams(executable_, static_cast<CUgraphNode>(node), &parameters),
          "update a graph's kernel");
  }

  void update(Node node, const Copy& copy) override {
    CUDA_MEMCPY3D parameters{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                             .srcDevice = std::bit_cast<CUdeviceptr>(copy.from),
                             .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                             .dstDevice = std::bit_cast<CUdeviceptr>(copy.to),
                             .WidthInBytes = static_cast<size_t>(copy.bytes),
                             .Height = 1,
                             .Depth = 1};
    check(driver().cuGraphExecMemcpyNodeSetParams(executable_, static_cast<CUgraphNode>(node), &parameters,
                                                  contextOf(queue_.device())),
          "update a graph's copy");
  }

  void launch(c10::Stream stream) override {
    check(driver().cuGraphLaunch(executable_, static_cast<CUstream>(stream.native_handle())), "launch a graph");
  }

 private:
  struct Capture {
    CUgraph graph;
    /// What the next node will depend on.
    std::span<const CUgraphNode> last;
  };

  Capture inspect() const {
    CUstreamCaptureStatus status{};
    CUgraph graph = nullptr;
    const CUgraphNode* last = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    size_t count = 0;
    check(driver().cuStreamGetCaptureInfo_v3(stream_, &status, nullptr, &graph, &last, &edges, &count),
          "inspect a capture");
    TORCH_CHECK(status == CU_STREAM_CAPTURE_STATUS_ACTIVE, "it does what a capture does not allow");
    return {graph, {last, count}};
  }

  Node noteLast() {
    std::span<const CUgraphNode> last = inspect().last;
    TORCH_CHECK(last.size() == 1, "it is not one node of the graph");
    seen_.insert(last[0]);
    return last[0];
  }

  Queue queue_;
  CUstream stream_;
  bool isCapturing_ = true;
  absl::flat_hash_set<CUgraphNode> seen_;
  /// Its nodes name those of the executable.
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

}  // namespace

std::unique_ptr<DeviceGraph> beginCudaGraph(c10::Stream stream) { return std::make_unique<CudaGraph>(stream); }

c10::Stream createStream(c10::Device device) {
  Queue entersContext(c10::Stream(c10::Stream::DEFAULT, device));
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  // PyTorch knows a stream that is not its own by its address.
  return c10::Stream(c10::Stream::UNSAFE, device, std::bit_cast<c10::StreamId>(stream));
}

}  // namespace bide::gpu
