// torch.autocast("bide") follows CUDA's lists of ops. Casts fuse, so every op gets its dtype by way of its inputs.
#include <ATen/autocast_mode.h>

#include <span>

#include "device/backing.h"
#include "device/registration.h"

namespace bide::device {
namespace {

using c10::DispatchKey;

enum class Precision : uint8_t { Lower, Float, FloatUnlessGiven, Widest };

c10::ScalarType widestAmong(c10::ArrayRef<c10::IValue> values, c10::ScalarType widest) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) widest = at::autocast::prioritize(widest, value.toTensor(), kType);
  }
  return widest;
}

template <Precision Kind>
void castAndCall(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below(DispatchKey::AutocastPrivateUse1);
  size_t count = op.schema().arguments().size();
  std::span<c10::IValue> arguments = std::span(*stack).last(count);
  if (Kind == Precision::FloatUnlessGiven && !arguments[op.schema().argumentIndexWithName("dtype").value()].isNone())
    return op.callBoxed(stack);
  c10::ScalarType dtype = at::autocast::get_autocast_dtype(kType);
  if (Kind == Precision::Widest) dtype = widestAmong(torch::jit::last(*stack, count), dtype);
  if (Kind == Precision::Float || Kind == Precision::FloatUnlessGiven) dtype = c10::kFloat;
  for (c10::IValue& value : arguments) {
    if (value.isTensor()) value = at::autocast::cached_cast(dtype, value.toTensor(), kType);
    if (value.isTensorList()) value = at::autocast::cached_cast(dtype, at::TensorList(value.toTensorVector()), kType);
  }
  op.callBoxed(stack);
}

/// Each entry is "op" or "op, overload".
template <Precision Kind>
void add(torch::Library& library, std::initializer_list<std::string> entries) {
  for (std::string name : entries) {
    if (size_t comma = name.find(", "); comma != std::string::npos) name.replace(comma, 2, ".");
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<castAndCall<Kind>>());
  }
}

}  // namespace

void registerAutocast() {
  constexpr DispatchKey kKey = DispatchKey::AutocastPrivateUse1;
  static auto* const kAnyOp = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  static auto* const kAten = new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  kAnyOp->fallback(torch::CppFunction::makeFallthrough());
#define BIDE_ENTRY(...) #__VA_ARGS__,
#define BIDE_SECOND(function, name, ...) name,
  add<Precision::Lower>(*kAten, {AT_FORALL_LOWER_PRECISION_FP(BIDE_ENTRY)});
  add<Precision::Float>(*kAten, {AT_FORALL_FP32(BIDE_ENTRY) AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(BIDE_SECOND)});
  add<Precision::FloatUnlessGiven>(*kAten, {AT_FORALL_FP32_SET_OPT_DTYPE(BIDE_ENTRY)});
  add<Precision::Widest>(*kAten, {AT_FORALL_PROMOTE(BIDE_ENTRY)});
#undef BIDE_ENTRY
#undef BIDE_SECOND
}

}  // namespace bide::device
