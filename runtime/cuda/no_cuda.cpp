// Takes the place of the driver and cuBLASLt in a build without the CUDA toolkit, where no scope can be on CUDA.
#include "runtime/cuda/cublaslt.h"
#include "runtime/cuda/device_graph.h"

namespace bide {
namespace {

[[noreturn]] void refuse() {
  TORCH_CHECK(false, "this Bide was built without CUDA: install the CUDA toolkit and build it again");
}

}  // namespace

compiler::Target gpu::describe(c10::DeviceIndex) { refuse(); }

int64_t gpu::totalMemory(c10::DeviceIndex) { refuse(); }

std::vector<std::shared_ptr<gpu::Function>> gpu::load(std::span<const compiler::Kernel* const>, c10::DeviceIndex) {
  refuse();
}

bool gpu::isInPrimaryContext() { return true; }
gpu::PrimaryContextGuard::PrimaryContextGuard(c10::Stream) {}
gpu::PrimaryContextGuard::~PrimaryContextGuard() = default;
gpu::Queue::Queue(c10::Stream) { refuse(); }

void gpu::Queue::launch(const Function&, int64_t, int, int, void*, bool) const { refuse(); }

void gpu::Queue::copy(void*, const void*, int64_t) const { refuse(); }

std::unique_ptr<gpu::DeviceGraph> gpu::beginCudaGraph(c10::Stream) { refuse(); }

c10::Stream gpu::createStream(c10::Device) { refuse(); }

bool isPlainMatmul(const EagerOp&) { return false; }

bool runMatmulInto(void*, const compiler::Plan::Call&, const GlobalOpState&, std::span<void* const>,
                   std::span<const int64_t>, const gpu::Queue&) {
  refuse();
}

c10::DataPtr runMatmul(const compiler::Plan::Call&, const GlobalOpState&, std::span<void* const>,
                       std::span<const int64_t>, const gpu::Queue&) {
  refuse();
}

}  // namespace bide
