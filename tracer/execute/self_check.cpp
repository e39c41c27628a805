#include "tracer/execute/self_check.h"

#include <ATen/core/Formatting.h>
#include <ATen/ops/view_as_real.h>

#include "runtime/run.h"
#include "tracer/cache/to_trace.h"
#include "tracer/execute/op_by_op.h"

namespace bide {
namespace {

using Memory = std::vector<c10::DataPtr>;

at::Tensor wholeOf(const Graph& graph, int index, void* address) {
  int64_t bytes = graph.buffers[index]->bytes;
  return tensorOver(address, bytes, graph.stream.device(), {c10::kByte, {bytes}, {1}}, 0);
}

Memory copyInputs(const Graph& graph) {
  Memory memory(graph.buffers.size());
  for (const LazyStorage* buffer : graph.buffers) {
    if (!buffer->input) continue;
    memory[buffer->index] = allocate(graph.stream.device(), buffer->bytes);
    wholeOf(graph, buffer->index, memory[buffer->index].get())
        .copy_(wholeOf(graph, buffer->index, buffer->memory.get()));
  }
  return memory;
}

/// Sums in another order differ by a fraction of the tensor's scale, not of each element's.
std::optional<std::string> compare(const at::Tensor& got, const at::Tensor& want) {
  if (want.is_complex()) return compare(at::view_as_real(got), at::view_as_real(want));
  if (c10::isFloat8Type(want.scalar_type())) return compare(got.to(c10::kHalf), want.to(c10::kHalf));
  at::Tensor differs = got.ne(want);
  if (want.is_floating_point()) {
    double tolerance = want.element_size() == 2 ? 5e-2 : 1e-3;
    if (want.element_size() == 8) tolerance = 1e-8;
    at::Tensor wide = want.to(c10::kDouble);
    double scale = wide.nan_to_num(0, 0, 0).square().mean().sqrt().item<double>();
    differs = got.to(c10::kDouble).isclose(wide, tolerance, tolerance * scale, /*equal_nan=*/true).logical_not();
  }
  auto count = differs.sum().item<int64_t>();
  if (count == 0) return std::nullopt;
  return c10::str(count, " of ", want.numel(), " elements, such as ", got.masked_select(differs)[0].item(), " for ",
                  want.masked_select(differs)[0].item());
}

/// The first node whose result is in a `live` buffer that the two ways compute differently.
std::optional<std::string> firstDifference(const Graph& graph, const Specialization& specialization,
                                           const std::vector<bool>& live,
                                           std::shared_ptr<const Program> program) BIDE_NEEDS_LOCK {
  c10::Device device = graph.stream.device();
  Memory want = copyInputs(graph);
  if (!runOpByOp(graph, live, device, want, /*counted=*/false).failures.empty()) return std::nullopt;
  Memory got = copyInputs(graph);
  Run run(std::move(program));
  for (int i = 0; i < std::ssize(got); ++i) {
    run.bind(i, got[i].get());
    if (!live[i]) run.donate(i, std::move(got[i]));
  }
  run.scalars() = graph.scalars;
  fitRun(run, graph, specialization);
  run.advance(run.program().plan.steps.size(), graph.stream);
  if (device.is_cuda()) graph.stream.synchronize();
  if (run.errorFlags().any()) return std::nullopt;

  std::vector<size_t> lastWriter(got.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (int buffer : graph.writtenBy(graph.nodes[i])) lastWriter[buffer] = i;
  }
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Graph::Node& node = graph.nodes[i];
    const OpMeta& meta = node.meta();
    std::vector<std::tuple<int, Layout, int64_t>> views;
    // These have results that they leave undefined, and are eager's own kernels in any case.
    bool hasScratch = meta.op->library || meta.op->takesLengths;
    for (size_t r = 0; r < meta.results.size() && (r == 0 || !hasScratch); ++r) {
      views.emplace_back(node.firstResult + r, meta.results[r].layout, meta.results[r].offset);
    }
    for (size_t o = 0; o < meta.operands.size(); ++o) {
      auto [buffer, offset] = graph.operandsOf(node)[o];
      if (meta.operands[o].written) views.emplace_back(buffer, meta.operands[o].layout, offset);
    }
    for (const auto& [buffer, layout, offset] : views) {
      if (!live[buffer] || lastWriter[buffer] != i || layout.numel() == 0) continue;
      if (!got[buffer]) got[buffer] = run.takeResult(buffer);
      auto view = [&](Memory& memory) {
        return tensorOver(memory[buffer].get(), graph.buffers[buffer]->bytes, device, layout, offset);
      };
      if (std::optional<std::string> difference = compare(view(got), view(want))) {
        return c10::str("aten::", meta.op->name, ", called at ", node.trieNode->source.str(),
                        ", differs from eager in ", *difference);
      }
    }
  }
  return std::nullopt;
}

}  // namespace

void checkProgram(const Graph& graph, const Specialization& specialization, std::shared_ptr<const Program> program,
                  const Settings& settings) try {
  std::optional<std::string> difference =
      firstDifference(graph, specialization, specialization.live, std::move(program));
  if (!difference) return;
  // The cause may be a value that the program never stores.
  std::vector<bool> all(graph.buffers.size(), true);
  std::optional<std::string> earlier = firstDifference(
      graph, specialization, all, compileGraph(graph, toTrace(graph, all, specialization, settings), settings));
  TORCH_WARN("bide: the result of ", earlier.value_or(*difference));
} catch (const std::exception& error) {
  TORCH_WARN("bide could not check a graph: ", error.what());
}

}  // namespace bide
