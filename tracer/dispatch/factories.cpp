#include "tracer/dispatch/factories.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include "runtime/capacity.h"
#include "tracer/dispatch/intercept.h"
#include "tracer/dispatch/unboxed_kernel.h"
#include "tracer/record/tracer.h"
#include "tracer/script/weight_casts.h"

namespace bide {
namespace {

class NoMemory final : public c10::Allocator {
 public:
  explicit NoMemory(c10::Device device) : device_(device) {}
  c10::DataPtr allocate(size_t /*bytes*/) override { return {nullptr, device_}; }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}

 private:
  c10::Device device_;
};

using MakeTensor = c10::function_ref<at::TensorBase(c10::Allocator*, c10::DispatchKeySet, c10::ScalarType)>;

/// Undefined if the tensor should get its memory now.
at::Tensor makeUnallocated(const c10::TensorOptions& options, MakeTensor make) {
  c10::Device device = options.device();
  c10::ScalarType dtype = options.dtype().toScalarType();
  if (!mayDefer(device.type()) || options.layout() != c10::kStrided || options.pinned_memory() ||
      !toCompilerType(dtype) || at::globalContext().deterministicAlgorithms()) {
    return {};
  }
  if (device.is_cuda()) {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    c10::impl::VirtualGuardImpl devices(c10::kCUDA);
    if (!device.has_index()) device = devices.getDevice();
    if (device.index() >= devices.deviceCount()) return {};
  } else {
    device = c10::kCPU;
  }
  NoMemory none(device);
  at::Tensor tensor = make(&none, c10::DispatchKeySet(options.computeDispatchKey()), dtype);
  c10::StorageImpl& storage = storageOf(tensor);
  storage.set_allocator(allocatorFor(device.type()));
  auto bytes = static_cast<int64_t>(storage.nbytes());
  if (bytes == 0 || !couldFit(bytes, device)) return {};
  TracerLock lock;
  if (!Tracer::defersOn(device.type())) return {};
  Tracer::get().allocateLazily(storage, bytes);
  return tensor;
}

c10::TensorOptions optionsOf(std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                             std::optional<c10::Device> device, std::optional<bool> pinned) {
  return c10::TensorOptions().dtype(dtype).layout(layout).device(device).pinned_memory(pinned);
}

at::Tensor empty(c10::SymIntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                 std::optional<c10::Device> device, std::optional<bool> pinned,
                 std::optional<c10::MemoryFormat> format) {
  if (std::optional<c10::IntArrayRef> known = c10::asIntArrayRefSlowOpt(sizes)) {
    at::Tensor tensor =
        makeUnallocated(optionsOf(dtype, layout, device, pinned), [&](auto* allocator, auto keys, auto type) {
          return at::detail::empty_generic(*known, allocator, keys, type, format);
        });
    if (tensor.defined()) return tensor;
  }
  c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, layout, device));
  return at::_ops::empty_memory_format::redispatch(keys, sizes, dtype, layout, device, pinned, format);
}

at::Tensor emptyStrided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides, std::optional<c10::ScalarType> dtype,
                        std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                        std::optional<bool> pinned) {
  std::optional<c10::IntArrayRef> knownSizes = c10::asIntArrayRefSlowOpt(sizes);
  std::optional<c10::IntArrayRef> knownStrides = c10::asIntArrayRefSlowOpt(strides);
  if (knownSizes && knownStrides) {
    at::Tensor tensor =
        makeUnallocated(optionsOf(dtype, layout, device, pinned), [&](auto* allocator, auto keys, auto type) {
          return at::detail::empty_strided_generic(*knownSizes, *knownStrides, allocator, keys, type);
        });
    if (tensor.defined()) return tensor;
  }
  c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, layout, device));
  return at::_ops::empty_strided::redispatch(keys, sizes, strides, dtype, layout, device, pinned);
}

/// A plain cast is recorded as PyTorch would have it, an `empty_strided` and a `copy_`, without dispatching either.
at::Tensor recordCast(const at::Tensor& source, c10::ScalarType dtype) {
  static const auto* const kCopy = new OpInfo(c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", ""));
  if (!isPlain(source) || !source.is_non_overlapping_and_dense()) return {};
  at::Tensor result = makeUnallocated(source.options().dtype(dtype), [&](auto* allocator, auto keys, auto type) {
    return at::detail::empty_strided_generic(source.sizes(), source.strides(), allocator, keys, type);
  });
  if (!result.defined()) return {};
  // The op returns its first argument, which therefore has to be owned.
  Borrowed<3> arguments(false, source, false);
  arguments.values[0] = result;
  auto disown = c10::make_scope_exit([&] { arguments.values[0] = {}; });
  OpMeta::Values returns;
  return recordIfKnown(*kCopy, source.key_set(), arguments.values, returns).isRecorded ? result : result.copy_(source);
}

at::Tensor copyOf(const at::Tensor& source, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                  std::optional<c10::Device> device, std::optional<bool> pinned, bool nonBlocking,
                  std::optional<c10::MemoryFormat> format) {
  bool keepsLayout = layout.value_or(c10::kStrided) == c10::kStrided && !pinned.value_or(false) &&
                     format.value_or(c10::MemoryFormat::Preserve) == c10::MemoryFormat::Preserve;
  bool onlyCasts = dtype && keepsLayout && (!device || *device == source.device());
  // Otherwise the `copy_` would add to the result's version.
  bool isBelowAutograd = c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
  if (onlyCasts && isBelowAutograd && mayDefer(source.device().type())) {
    if (at::Tensor result = recordCast(source, *dtype); result.defined()) return result;
  }
  // A copy from the host runs eagerly, which would keep a call that starts an empty cache from being a region.
  bool uploadsNothing = device && device->is_cuda() && source.is_cpu() && isPlain(source) && source.numel() == 0 &&
                        dtype.value_or(source.scalar_type()) == source.scalar_type();
  if (uploadsNothing && keepsLayout && isBelowAutograd && mayDefer(c10::kCUDA))
    return at::empty_strided(source.sizes(), source.strides(), source.options().device(*device));
  c10::DispatchKeySet keys = c10::impl::computeDispatchKeySet(
      c10::DispatchKeySet(c10::computeDispatchKey(dtype, layout, device)) | source.key_set(), kBelowTracer);
  return at::_ops::_to_copy::redispatch(keys, source, dtype, layout, device, pinned, nonBlocking, format);
}

at::Tensor toCopy(const at::Tensor& source, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                  std::optional<c10::Device> device, std::optional<bool> pinned, bool nonBlocking,
                  std::optional<c10::MemoryFormat> format) {
  at::Tensor result = weight_casts::takeSubstitute();
  if (!result.defined()) result = copyOf(source, dtype, layout, device, pinned, nonBlocking, format);
  weight_casts::note(source, result);
  return result;
}

}  // namespace

void registerFactories() {
  static auto* const kLibrary =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  kLibrary->impl("empty.memory_format", TORCH_FN(empty));
  kLibrary->impl("empty_strided", TORCH_FN(emptyStrided));
  kLibrary->impl("_to_copy", TORCH_FN(toCopy));
}

}  // namespace bide
