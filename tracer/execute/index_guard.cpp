#include "tracer/execute/index_guard.h"

namespace bide {

void guardIndices(const OpMeta& meta, std::span<at::Tensor> operands, const ErrorFlags& flags, size_t check) {
  const EagerOp& op = *meta.eager;
  const std::string& baseName = meta.op->baseName;
  const c10::FunctionSchema& schema = op.handle.schema();
  auto integer = [&](const char* name) { return op.arguments[schema.argumentIndexWithName(name).value()].toInt(); };
  auto operandNamed = [&](const char* name) {
    return std::ranges::find(op.placeholders, schema.argumentIndexWithName(name).value(), &Placeholder::argument) -
           op.placeholders.begin();
  };
  auto sizeOfSelf = [&](int64_t dim) {
    const at::Tensor& self = operands[operandNamed("self")];
    return self.dim() == 0 ? 1 : self.size(dim);
  };

  for (size_t i = 0; i < operands.size(); ++i) {
    const Placeholder& placeholder = op.placeholders[i];
    const std::string& name = schema.arguments()[placeholder.argument].name();
    if (name != "index" && name != "indices" && name != "target") continue;
    if (placeholder.item != Placeholder::kWhole && (placeholder.dtype == c10::kBool || placeholder.dtype == c10::kByte))
      continue;
    int64_t size = 0;
    if (placeholder.item != Placeholder::kWhole) {
      size = sizeOfSelf(placeholder.item);
    } else if (name == "target") {
      size = sizeOfSelf(operands[operandNamed("self")].dim() > 1 ? 1 : 0);
    } else if (name == "indices") {
      size = integer("num_weights");
    } else {
      size = baseName == "take" ? operands[operandNamed("self")].numel() : sizeOfSelf(integer("dim"));
    }
    bool wraps = placeholder.item != Placeholder::kWhole || baseName == "take" || baseName == "index_fill";
    at::Tensor& index = operands[i];
    at::Tensor wide = index.to(c10::kLong);
    at::Tensor bad = wide.clamp(wraps ? -size : 0, size - 1).ne(wide);
    if (name == "target") bad.logical_and_(wide.ne(integer("ignore_index")));
    auto flag = static_cast<int64_t>(check + 1);
    tensorOver(flags.data(), flag + 1, index.device(), {c10::kBool, {2}, {flag}}, 0).masked_fill_(bad.any(), true);
    index = index.masked_fill(bad, 0);
  }
}

}  // namespace bide
