// The eager kernels of bide::replicate and bide::replicate_backward. Python has checked their arguments.
#include <ATen/ceil_div.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/searchsorted.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/base/memory.h"
#include "runtime/cuda/driver.h"
#include "runtime/replicate/replicate_kernels.h"

#ifdef BIDE_REPLICATE_PTX
asm(".pushsection .rodata\nbideReplicatePtx: .incbin \"" BIDE_REPLICATE_PTX "\"\n.byte 0\n.popsection");
#else
asm(".pushsection .rodata\nbideReplicatePtx: .byte 0\n.popsection");
#endif
extern "C" __attribute__((visibility("hidden"))) const char bideReplicatePtx[];

namespace bide::replicate {
namespace {

using at::Tensor;

/// Long runs spare searches and partial sums, but each processor needs several rounds of them to end with the others.
constexpr int64_t kRunsWanted = 16384;
constexpr int64_t kMaxPiecesPerRun = 16;

bool hasKernel(const Tensor& narrow, const Tensor& wide) {
  return wide.is_cuda() && bideReplicatePtx[0] != 0 &&
         std::max({wide.size(0), narrow.size(1), wide.size(1)}) <= kMaxSize;
}

const gpu::Function& kernelNamed(const std::string& name, c10::DeviceIndex device) {
  static std::mutex mutex;
  static auto* const kLoaded = new std::map<std::pair<std::string, c10::DeviceIndex>, std::shared_ptr<gpu::Function>>;
  std::scoped_lock lock(mutex);
  std::shared_ptr<gpu::Function>& function = (*kLoaded)[{name, device}];
  if (!function) {
    compiler::Kernel kernel{.name = name, .ptx = bideReplicatePtx};
    function = gpu::load(std::array{static_cast<const compiler::Kernel*>(&kernel)}, device)[0];
  }
  return *function;
}

/// The tensors are contiguous.
void launch(const std::string& name, const Tensor& narrow, const Tensor& wide, const Tensor& bins, bool sums) {
  c10::DeviceGuard device(wide.device());

  int64_t pieces = std::clamp<int64_t>(wide.nbytes() / kPieceBytes / kRunsWanted, 1, kMaxPiecesPerRun);
  int64_t runLength = pieces * kPieceBytes / wide.element_size();
  // Reading the address of a tensor that pending ops only read would flush them.
  Arguments arguments{.narrow = const_cast<void*>(narrow.const_data_ptr()),
                      .wide = const_cast<void*>(wide.const_data_ptr()),
                      .bins = bins.const_data_ptr<int32_t>(),
                      .rows = static_cast<int>(wide.size(0)),
                      .binCount = static_cast<int>(bins.numel()),
                      .columns = static_cast<int>(wide.size(1)),
                      .runLength = static_cast<int>(runLength)};
  bool isAligned =
      (reinterpret_cast<uintptr_t>(arguments.wide) | wide.size(1) * wide.element_size()) % kVectorBytes == 0;
  arguments.runsPerRow =
      static_cast<int>(at::ceil_div<int64_t>(wide.size(1) + (isAligned ? 0 : kVectorBytes), runLength));
  int64_t runs = wide.size(0) * arguments.runsPerRow;
  Tensor scratch = sums ? bins.new_zeros(3 * runs) : Tensor();
  if (sums) arguments.scratch = static_cast<uint32_t*>(scratch.data_ptr());
  gpu::Queue queue(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(wide.device()));
  queue.launch(kernelNamed(name, queue.device()), at::ceil_div<int64_t>(runs, kWarpsPerBlock), 1,
               kWarpsPerBlock * kWarpSize, &arguments);
}

/// The bin of each column. Those past the last bin are in one more.
Tensor ownersOf(const Tensor& bins, int64_t columns) {
  return at::searchsorted(bins.contiguous(), at::arange(columns, bins.options().dtype(c10::kLong)), false,
                          /*right=*/true);
}

void checkShapes(const Tensor& narrow, const Tensor& wide, const Tensor& bins) {
  TORCH_CHECK_VALUE(narrow.dim() == 2 && wide.dim() == 2 && bins.dim() == 1 && narrow.size(0) == wide.size(0) &&
                        narrow.size(1) == bins.size(0) && narrow.dtype() == wide.dtype() &&
                        bins.scalar_type() == c10::kInt && narrow.device() == wide.device() &&
                        bins.device() == wide.device() && (wide.element_size() == 2 || wide.element_size() == 4),
                    "the arguments do not fit: call bide.ops.replicate, which says why");
}

/// Gives `fill` a contiguous tensor that stands for `out`.
void fillContiguously(const Tensor& out, c10::function_ref<void(const Tensor&)> fill) {
  Tensor dense = out.is_contiguous() ? out : out.new_empty(out.sizes());
  // This makes the memory of a lazily cloned tensor its own.
  std::ignore = dense.data_ptr();
  fill(dense);
  if (!dense.is_same(out)) out.copy_(dense);
}

void spread(const Tensor& x, const Tensor& bins, const Tensor& out) {
  checkShapes(x, out, bins);
  if (out.numel() == 0) return;
  if (!hasKernel(x, out)) {
    out.copy_(at::constant_pad_nd(x, {0, 1}).index_select(1, ownersOf(bins, out.size(1))));
    return;
  }
  fillContiguously(out, [&](const Tensor& wide) {
    launch(c10::str("bide_replicate_", x.element_size()), x.contiguous(), wide, bins.contiguous(), /*sums=*/false);
  });
}

void sum(const Tensor& grad, const Tensor& bins, const Tensor& out) {
  checkShapes(out, grad, bins);
  if (out.numel() == 0) return;
  if (!hasKernel(out, grad) || grad.numel() == 0) {
    Tensor wide = grad.to(grad.is_floating_point() ? c10::kFloat : c10::kInt);
    Tensor sums = wide.new_zeros({out.size(0), out.size(1) + 1}).index_add_(1, ownersOf(bins, grad.size(1)), wide);
    out.copy_(sums.slice(1, 0, -1));
    return;
  }
  fillContiguously(out, [&](const Tensor& narrow) {
    launch(c10::str("bide_replicate_backward_", grad.scalar_type()), narrow, grad.contiguous(), bins.contiguous(),
           /*sums=*/true);
  });
}

TORCH_LIBRARY_FRAGMENT(bide, library) {
  library.def("replicate(Tensor x, Tensor bins, Tensor(a!) out) -> ()");
  library.def("replicate_backward(Tensor grad, Tensor bins, Tensor(a!) out) -> ()");
  for (c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl("replicate", torch::dispatch(key, spread));
    library.impl("replicate_backward", torch::dispatch(key, sum));
  }
}

}  // namespace
}  // namespace bide::replicate
