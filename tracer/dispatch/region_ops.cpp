// The ops by which Python reaches the regions. Going through the dispatcher spares the extension PyTorch's Python ABI.
#include "tracer/record/tracer.h"

namespace bide {
namespace {

std::tuple<bool, std::vector<at::Tensor>, std::vector<int64_t>> replayRegion(int64_t region,
                                                                             std::vector<at::Tensor> tensors,
                                                                             std::vector<int64_t> numbers,
                                                                             bool tracksGradients, bool isAlone) {
  RegionCache::Inputs inputs{region, std::move(tensors), std::move(numbers), tracksGradients};
  inputs.isAlone = isAlone;
  TracerLock lock;
  std::optional<RegionCache::Outputs> outputs = Tracer::get().replayRegion(inputs);
  if (!outputs) return {};
  return {true, std::move(outputs->tensors), std::move(outputs->numbers)};
}

void finishRegion(std::vector<at::Tensor> given, std::vector<at::Tensor> tensors, std::vector<int64_t> numbers,
                  bool succeeded) {
  RegionCache::Inputs inputs{.tensors = std::move(given)};
  RegionCache::Outputs outputs{std::move(tensors), std::move(numbers)};
  TracerLock lock;
  Tracer::get().finishRegion(inputs, succeeded ? &outputs : nullptr);
}

TORCH_LIBRARY(bide_regions, library) {
  library.def(
      "replay(int region, Tensor[] tensors, int[] numbers, bool tracks_gradients, bool alone=False) -> (bool, "
      "Tensor[], int[])",
      replayRegion);
  library.def("finish(Tensor[] inputs, Tensor[] tensors, int[] numbers, bool succeeded) -> ()", finishRegion);
}

}  // namespace
}  // namespace bide
