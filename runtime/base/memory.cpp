#include "runtime/base/memory.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>

#include <array>

namespace bide {
namespace {

/// In the order of compiler::DType.
constexpr std::array kTorchTypes{
    c10::kBool,   c10::kByte,          c10::kUInt16,      c10::kUInt32,       c10::kUInt64,       c10::kChar,
    c10::kShort,  c10::kInt,           c10::kLong,        c10::kHalf,         c10::kBFloat16,     c10::kFloat,
    c10::kDouble, c10::kFloat8_e4m3fn, c10::kFloat8_e5m2, c10::kComplexFloat, c10::kComplexDouble};

}  // namespace

Layout Layout::of(const at::TensorBase& tensor) {
  return {tensor.scalar_type(), c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides())};
}

int64_t Layout::span() const {
  int64_t last = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return 0;
    last += (sizes[dim] - 1) * strides[dim];
  }
  return last + 1;
}

bool Layout::addressesLike(const Layout& other) const {
  if (dtype != other.dtype || sizes != other.sizes) return false;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != other.strides[dim]) return false;
  }
  return true;
}

std::optional<compiler::DType> toCompilerType(c10::ScalarType dtype) {
  const auto* found = std::ranges::find(kTorchTypes, dtype);
  if (found == kTorchTypes.end()) return std::nullopt;
  return static_cast<compiler::DType>(found - kTorchTypes.begin());
}

c10::ScalarType toTorchType(compiler::DType dtype) { return kTorchTypes.at(static_cast<size_t>(dtype)); }

c10::Allocator* allocatorFor(c10::DeviceType type) {
  return type == c10::kCPU ? c10::GetCPUAllocator() : at::detail::getCUDAHooks().getCUDADeviceAllocator();
}

c10::DataPtr allocate(c10::Device device, int64_t bytes) { return allocatorFor(device.type())->allocate(bytes); }

c10::Storage storageOver(c10::DataPtr data, int64_t bytes, c10::Allocator* allocator) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), std::move(data), allocator,
          allocator != nullptr};
}

at::Tensor tensorOver(c10::Storage storage, const Layout& layout, int64_t offset) {
  c10::DispatchKeySet keys(storage.device_type() == c10::kCPU ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
  auto tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(layout.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(layout.sizes), layout.strides, offset);
  return tensor;
}

at::Tensor tensorOver(void* address, int64_t bytes, c10::Device device, const Layout& layout, int64_t offset) {
  return tensorOver(storageOver(c10::DataPtr(address, device), bytes), layout, offset);
}

c10::DataPtr takeMemory(at::Tensor& result, int64_t bytes, const Layout& layout, int64_t offset) {
  TORCH_CHECK(
      result.defined() && result.scalar_type() == layout.dtype && result.sizes() == c10::IntArrayRef(layout.sizes),
      "bide: an eager kernel's result has another shape or dtype than when it was recorded");
  c10::StorageImpl* storage = result.storage().unsafeGetStorageImpl();
  if (result.use_count() == 1 && result.storage().use_count() == 1 &&
      std::cmp_greater_equal(storage->nbytes(), bytes) && storage->data_ptr().get_context() == storage->data() &&
      result.storage_offset() == offset && Layout::of(result).addressesLike(layout)) {
    return std::exchange(storage->_mutable_data_ptr_no_checks(), {const_cast<void*>(storage->data()), result.device()});
  }
  c10::DataPtr memory = allocate(result.device(), bytes);
  tensorOver(memory.get(), bytes, result.device(), layout, offset).copy_(result);
  result.reset();
  return memory;
}

}  // namespace bide
