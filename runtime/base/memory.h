// Device memory, and tensors over it.
#pragma once

#include <ATen/core/Tensor.h>

#include "codegen/interface.h"

namespace bide {

/// The shape of a tensor, apart from where it starts.
struct Layout {
  static Layout of(const at::TensorBase& tensor);
  /// The elements from the first to the last, gaps included.
  int64_t span() const;
  int64_t numel() const { return c10::multiply_integers(sizes); }
  int64_t itemSize() const { return static_cast<int64_t>(c10::elementSize(dtype)); }
  /// Whether they are equal but for the strides of dimensions of size 1.
  bool addressesLike(const Layout& other) const;
  bool operator==(const Layout&) const = default;

  c10::ScalarType dtype;
  c10::DimVector sizes;
  c10::DimVector strides;
};

std::optional<compiler::DType> toCompilerType(c10::ScalarType dtype);
c10::ScalarType toTorchType(compiler::DType dtype);

/// PyTorch's allocator. It serves the current device and stream.
c10::Allocator* allocatorFor(c10::DeviceType type);
c10::DataPtr allocate(c10::Device device, int64_t bytes);

c10::Storage storageOver(c10::DataPtr data, int64_t bytes, c10::Allocator* allocator = nullptr);
/// One that can grow.
inline c10::Storage emptyStorage(c10::Device device) {
  return storageOver({nullptr, device}, 0, allocatorFor(device.type()));
}
inline c10::StorageImpl& storageOf(const at::Tensor& tensor) { return *tensor.storage().unsafeGetStorageImpl(); }
inline uint32_t versionOf(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }
/// Does nothing if the version is that high already, as when another tensor shares the counter.
inline void raiseVersion(const at::Tensor& tensor, int64_t version) {
  while (!tensor.is_inference() && versionOf(tensor) < version) tensor.unsafeGetTensorImpl()->bump_version();
}
/// Makes writes to either tensor count for both, if both have version counters.
inline void shareVersion(const at::Tensor& base, const at::Tensor& alias) {
  if (base.is_inference() || alias.is_inference()) return;
  alias.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
}
at::Tensor tensorOver(c10::Storage storage, const Layout& layout, int64_t offset);
/// A tensor that does not own its memory.
at::Tensor tensorOver(void* address, int64_t bytes, c10::Device device, const Layout& layout, int64_t offset);

/// Takes the memory of an eager kernel's result, which is copied if the kernel did not lay it out as recorded.
/// The result is left as a view of that memory, or else undefined.
c10::DataPtr takeMemory(at::Tensor& result, int64_t bytes, const Layout& layout, int64_t offset);

}  // namespace bide
