// The one kernel of the `bide` device: it runs any op on the backing tensors, and copies nothing.
#include "device/backing.h"
#include "device/registration.h"
#include "device/storage.h"
#include "runtime/base/memory.h"
#include "runtime/base/thread_mode.h"
#include "tracer/ops/op_info.h"

namespace bide::device {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

/// Replaces each tensor in an argument or a result. Lists are copied, since the caller may share them.
void mapTensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> map) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = map(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.extract(i);
      mapTensors(item, map);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

void copyLayout(const at::Tensor& from, const at::Tensor& to) {
  c10::TensorImpl& impl = *to.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  impl._set_conj(from.is_conj());
  impl._set_neg(from.is_neg());
}

at::Tensor twinOf(const at::Tensor& tensor, c10::Storage storage) {
  c10::DispatchKeySet keys(c10::computeDispatchKey({}, {}, storage.device()));
  c10::BackendComponent backend = keys.highestBackendKey();
  keys = keys | c10::getAutocastRelatedKeySetFromBackend(backend);
  if (tensor._is_zerotensor()) keys = keys.add(DispatchKey::ZeroTensor);
  // It is an inference tensor if the original is, whatever the thread's mode.
  if (!tensor.is_inference()) keys = keys | c10::getAutogradRelatedKeySetFromBackend(backend);
  at::Tensor twin =
      at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage), keys, tensor.dtype());
  copyLayout(tensor, twin);
  return twin;
}

bool isWritten(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// One call, with its arguments turned into the backing device's.
class Forwarding {
 public:
  explicit Forwarding(const c10::OperatorHandle& op) : op_(op) {}

  void enter(c10::IValue& value, const c10::Argument& argument) {
    if (value.isDevice() && value.toDevice().type() == kType) {
      value = toBacking(value.toDevice());
    } else if (value.isStorage()) {
      if (value.toStorage().device_type() != kType) refuse(value.toStorage().device());
      storages_.push_back(value.toStorage());
      value = backingOf(storages_.back());
    }
    mapTensors(value, [&](const at::Tensor& tensor) {
      return tensor.device().type() == kType ? unwrap(tensor, argument) : admit(tensor, argument);
    });
  }

  /// Whether an argument is a tensor of another device, which other code sees and so cannot be left pending.
  bool reachesOutside() const { return reachesOutside_; }

  void leave(std::span<c10::IValue> results) {
    for (const c10::Storage& storage : storages_) followBacking(storage);
    for (const auto& [shown, backing, written] : tensors_) {
      if (!written || shown.is_same(backing)) continue;
      if (!backingOf(shown.storage()).is_alias_of(backing.storage()))
        shown.unsafeGetTensorImpl()->set_storage_keep_dtype(standIn(backing.storage()));
      if (shown.sizes() != backing.sizes() || shown.strides() != backing.strides() ||
          shown.storage_offset() != backing.storage_offset()) {
        copyLayout(backing, shown);
      }
    }
    for (c10::IValue& result : results) mapTensors(result, [&](const at::Tensor& tensor) { return wrap(tensor); });
  }

 private:
  struct Pair {
    at::Tensor shown;
    at::Tensor backing;
    bool written;
  };

  at::Tensor unwrap(const at::Tensor& tensor, const c10::Argument& argument) {
    // Kernels compare tensors by identity to allow x.op_(x). Long lists come only from foreach ops, which need not.
    constexpr size_t kMaxCompared = 8;
    for (Pair& known : std::span(tensors_).first(std::min(kMaxCompared, tensors_.size()))) {
      if (!known.shown.is_same(tensor)) continue;
      known.written |= isWritten(argument);
      return known.backing;
    }
    at::Tensor backing = twinOf(tensor, backingOf(tensor.storage()));
    shareVersion(tensor, backing);
    if (tensor.requires_grad() && c10::GradMode::is_enabled() && !tensor.is_inference())
      backing.set_requires_grad(true);
    storages_.push_back(tensor.storage());
    tensors_.push_back({tensor, backing, isWritten(argument)});
    return backing;
  }

  /// Takes what CUDA takes from the CPU: numbers, indices, and either side of a copy.
  at::Tensor admit(const at::Tensor& tensor, const c10::Argument& argument) {
    const std::string& op = op_.operator_name().name;
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    bool isCopy = op == "aten::copy_" || op == "aten::_foreach_copy_";
    bool isIndex = argument.name() == "indices" && argument.type()->kind() == c10::TypeKind::ListType;
    bool isRead = tensor.is_cpu() && !isWritten(argument) && op != "aten::set_";
    if (isRead && !isCopy && (isIndex || tensor.dim() == 0))
      return backingType() == c10::kCPU ? tensor.clone() : tensor;
    // Of the ops that run eagerly anyway, some take lengths or seeds from the CPU.
    if (!isCopy && (!isRead || OpInfo(op_).deferrable)) refuse(tensor.device());
    reachesOutside_ = true;
    tensors_.push_back({tensor, tensor, isWritten(argument)});
    return tensor;
  }

  [[noreturn]] void refuse(c10::Device other) const {
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, bide and ",
                other, ", in ", op_.operator_name());
  }

  c10::Storage standIn(const c10::Storage& backing) {
    // Only a storage that something else holds can be an argument's or another result's.
    if (backing.use_count() > 1) {
      for (const c10::Storage& known : storages_) {
        if (backingOf(known).is_alias_of(backing)) return known;
      }
    }
    return storages_.emplace_back(standInFor(backing));
  }

  at::Tensor wrap(const at::Tensor& result) {
    if (result.use_count() > 1) {
      for (const Pair& known : tensors_) {
        if (known.backing.is_same(result)) return known.shown;
      }
    }
    if (result.device().type() != backingType()) return result;
    TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == c10::kStrided && !result.is_quantized() && !result.is_nested(),
                                "the bide device holds only dense tensors, and ", op_.operator_name(),
                                " makes another kind");
    return twinOf(result, standIn(result.storage()));
  }

  const c10::OperatorHandle& op_;
  c10::SmallVector<Pair, 4> tensors_;
  c10::SmallVector<c10::Storage, 4> storages_;
  bool reachesOutside_ = false;
};

void runOnBacking(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Forwarding call(op);
  for (size_t i = 0; i < schema.arguments().size(); ++i)
    call.enter(torch::jit::peek(*stack, i, schema.arguments().size()), schema.arguments()[i]);
  c10::DispatchKeySet keys(backingType() == c10::kCPU ? DispatchKey::CPU : DispatchKey::CUDA);
  if (op.hasKernelForDispatchKey(DispatchKey::BackendSelect)) keys = keys.add(DispatchKey::BackendSelect);
  {
    InDeviceOp inside;
    ThreadModeGuard mode(call.reachesOutside() && threadMode() == ThreadMode::Record ? ThreadMode::Eager
                                                                                     : threadMode());
    op.redispatchBoxed(keys, stack);
  }
  call.leave(std::span(*stack).last(schema.returns().size()));
}

/// A composite kernel comes before the fallback. It would hide the op from the tracer, or find no kernel for this
/// device.
bool needsOwnKernel(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  auto choosesDevice = [](const c10::Argument& argument) { return argument.name() == "device"; };
  return name.starts_with("aten::") && !isTransparent(op) && name != "aten::_pack_padded_sequence" &&
         !op.hasKernelForDispatchKey(DispatchKey::PrivateUse1) &&
         std::ranges::none_of(op.schema().arguments(), choosesDevice) &&
         (op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
          op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional));
}

}  // namespace

void registerForwarding() {
  static auto* const kAnyOp =
      new torch::Library(torch::Library::IMPL, "_", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  static auto* const kAten =
      new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  kAnyOp->fallback(torch::CppFunction::makeFromBoxedFunction<runOnBacking>());
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (op && needsOwnKernel(*op))
      kAten->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<runOnBacking>());
  }
}

}  // namespace bide::device
