#include "runtime/base/parallel.h"

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

namespace bide {

void parallelFor(int64_t tasks, int64_t grain, TaskRange run) {
  if (grain == 0 || tasks <= grain) return run(0, tasks);
  auto call = [](int64_t first, int64_t end, void* range) { (*static_cast<TaskRange*>(range))(first, end); };
  TORCH_CHECK(torch_parallel_for(0, tasks, grain, call, &run) == 0, "bide: PyTorch's thread pool failed");
}

}  // namespace bide
