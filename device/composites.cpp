// Where PyTorch's composite ops ask which device they are on, and expect more of this one than the backing has.
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>

#include "device/backing.h"
#include "device/registration.h"

namespace bide::device {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

/// With this, `module.to()` changes parameters in place, so that tied ones stay tied.
bool canSwapData(const Tensor& self, const Tensor& from) {
  auto isPlain = [](const Tensor& tensor) {
    return tensor.layout() == c10::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           !tensor.key_set().has(c10::DispatchKey::Python) && !tensor.is_meta();
  };
  return self.key_set() == from.key_set() || (isPlain(self) && isPlain(from));
}

int64_t chooseAttention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
                        double dropout, bool causal, std::optional<double> scale, bool grouped) {
  int64_t choice = at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped);
  // On any device but CUDA itself, PyTorch takes flash attention to mean the CPU's.
  if (backingType() == c10::kCPU || choice != static_cast<int64_t>(at::SDPBackend::flash_attention)) return choice;
  bool suitsEfficient = !grouped && query.size(-1) % 8 == 0;
  return static_cast<int64_t>(suitsEfficient ? at::SDPBackend::efficient_attention : at::SDPBackend::math);
}

Tensor biased(const Tensor& gates, const OptionalTensor& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

// These two return no workspace, since autograd differentiates their parts.

std::tuple<Tensor, Tensor, Tensor> lstmCell(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                                            const OptionalTensor& inputBias, const OptionalTensor& hiddenBias) {
  std::vector<Tensor> gates = (biased(input, inputBias) + biased(hidden, hiddenBias)).chunk(4, 1);
  Tensor next = (gates[1].sigmoid() * cell) + (gates[0].sigmoid() * gates[2].tanh());
  return {gates[3].sigmoid() * next.tanh(), next, Tensor()};
}

std::tuple<Tensor, Tensor> gruCell(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                   const OptionalTensor& inputBias, const OptionalTensor& hiddenBias) {
  std::vector<Tensor> x = biased(input, inputBias).chunk(3, 1);
  std::vector<Tensor> h = biased(hidden, hiddenBias).chunk(3, 1);
  Tensor candidate = (x[2] + (h[2] * (x[0] + h[0]).sigmoid())).tanh();
  return {((state - candidate) * (x[1] + h[1]).sigmoid()) + candidate, Tensor()};
}

}  // namespace

void registerComposites() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(chooseAttention);
  for (c10::DispatchKey key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    static auto* const kLibraries = new std::vector<torch::Library>;
    torch::Library& library = kLibraries->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library.impl("_has_compatible_shallow_copy_type", TORCH_FN(canSwapData));
    library.impl("_thnn_fused_lstm_cell", TORCH_FN(lstmCell));
    library.impl("_thnn_fused_gru_cell", TORCH_FN(gruCell));
  }
}

}  // namespace bide::device
