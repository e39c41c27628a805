#include "tracer/ops/index_check.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/stack.h>

#include "runtime/base/parallel.h"
#include "runtime/base/thread_mode.h"

namespace bide {
namespace {

/// Whether all of the indices but `ignored` are in [first, end).
bool areWithin(std::span<const int64_t> indices, int64_t first, int64_t end, std::optional<int64_t> ignored) {
  // With no comparison, this loop is vectorized for any processor. The top bit shows an index outside.
  uint64_t signs = 0;
  for (uint64_t index : indices)
    signs |= (index - static_cast<uint64_t>(first)) | (static_cast<uint64_t>(end - 1) - index);
  return static_cast<int64_t>(signs) >= 0 || std::ranges::all_of(indices, [&](int64_t index) {
           return (index >= first && index < end) || index == ignored;
         });
}

bool areWithin(const at::Tensor& indices, int64_t first, int64_t end, std::optional<int64_t> ignored) {
  if (indices.is_cpu() && indices.scalar_type() == c10::kLong && indices.is_non_overlapping_and_dense()) {
    constexpr int64_t kIndicesPerThread = 32768;
    const int64_t* all = indices.const_data_ptr<int64_t>();
    std::atomic<bool> isAnyOutside = false;
    parallelFor(indices.numel(), kIndicesPerThread, [&](int64_t from, int64_t to) {
      if (!areWithin(std::span(all + from, all + to), first, end, ignored)) isAnyOutside = true;
    });
    return !isAnyOutside;
  }
  CleanDispatch clean;
  at::Tensor distinct = indices;
  for (int64_t dim = 0; dim < indices.dim(); ++dim) {
    if (indices.stride(dim) == 0) distinct = distinct.narrow(dim, 0, 1);
  }
  // One copy takes less time than the launches of a reduction.
  constexpr int64_t kFewIndices = 16384;
  if (distinct.numel() <= kFewIndices)
    return areWithin(distinct.cpu().to(c10::kLong).contiguous(), first, end, ignored);
  distinct = distinct.to(c10::kLong);
  auto [least, greatest] = at::aminmax(ignored ? distinct.masked_fill(distinct.eq(*ignored), 0) : distinct);
  return areWithin(at::stack({least, greatest}).cpu(), first, end, std::nullopt);
}

bool areProbabilities(const at::Tensor& values) {
  CleanDispatch clean;
  auto [least, greatest] = at::aminmax(values);
  return least.ge(0).logical_and(greatest.le(1)).item<bool>();
}

}  // namespace

bool hasBadIndex(const OpMeta& meta, std::span<const at::Tensor* const> operands,
                 c10::function_ref<bool(const at::Tensor&)> readable) {
  const EagerOp& op = *meta.eager;
  const std::string& baseName = meta.op->baseName;
  const c10::FunctionSchema& schema = op.handle.schema();
  auto integer = [&](const char* name) { return op.arguments[schema.argumentIndexWithName(name).value()].toInt(); };
  auto operandNamed = [&](const char* name) {
    return std::ranges::find(op.placeholders, schema.argumentIndexWithName(name).value(), &Placeholder::argument) -
           op.placeholders.begin();
  };
  auto sizeOfSelf = [&](int64_t dim) {
    const at::Tensor& self = *operands[operandNamed("self")];
    return self.dim() == 0 ? 1 : self.size(dim);
  };
  if (baseName == "binary_cross_entropy") {
    return std::ranges::any_of(operands.first(2), [&](const at::Tensor* values) {
      return values->numel() != 0 && readable(*values) && !areProbabilities(*values);
    });
  }

  for (size_t i = 0; i < operands.size(); ++i) {
    const Placeholder& placeholder = op.placeholders[i];
    const std::string& name = schema.arguments()[placeholder.argument].name();
    if (name != "index" && name != "indices" && name != "target") continue;
    if (placeholder.item != Placeholder::kWhole && (placeholder.dtype == c10::kBool || placeholder.dtype == c10::kByte))
      continue;
    if (operands[i]->numel() == 0 || !readable(*operands[i])) continue;
    int64_t size = 0;
    if (placeholder.item != Placeholder::kWhole) {
      size = sizeOfSelf(placeholder.item);
    } else if (name == "target") {
      size = sizeOfSelf(operands[operandNamed("self")]->dim() > 1 ? 1 : 0);
    } else if (name == "indices") {
      size = schema.argumentIndexWithName("weight") ? operands[0]->size(0) : integer("num_weights");
    } else {
      size = baseName == "take" ? operands[operandNamed("self")]->numel() : sizeOfSelf(integer("dim"));
    }
    bool wraps = placeholder.item != Placeholder::kWhole || baseName == "take" || baseName == "index_fill";
    std::optional<int64_t> ignored = name == "target" ? std::optional(integer("ignore_index")) : std::nullopt;
    if (!areWithin(*operands[i], wraps ? -size : 0, size, ignored)) return true;
  }
  return false;
}

bool hasBadIndex(const OpMeta& meta, const Tensors& operands) {
  if (!meta.op->indexes) return false;
  c10::SmallVector<const at::Tensor*, 8> pointers;
  for (const at::Tensor& operand : operands) pointers.push_back(&operand);
  return hasBadIndex(meta, pointers, [](const at::Tensor&) { return true; });
}

}  // namespace bide
