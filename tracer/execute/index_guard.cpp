#include "tracer/execute/index_guard.h"

namespace bide {

void guardIndices(const Signature& signature, std::span<at::Tensor> operands, const ErrorFlags& flags, size_t check) {
  const EagerOp& op = *signature.eager;
  const std::string& baseName = signature.op->baseName;
  const c10::FunctionSchema& schema = op.handle.schema();
  auto integer = [&](const char* name) { return op.arguments[schema.argumentIndexWithName(name).value()].toInt(); };
  auto holeNamed = [&](const char* name) {
    return std::ranges::find(op.holes, schema.argumentIndexWithName(name).value(), &Hole::argument) - op.holes.begin();
  };
  auto sizeOfSelf = [&](int64_t dim) {
    const at::Tensor& self = operands[holeNamed("self")];
    return self.dim() == 0 ? 1 : self.size(dim);
  };

  for (size_t i = 0; i < operands.size(); ++i) {
    const Hole& hole = op.holes[i];
    const std::string& name = schema.arguments()[hole.argument].name();
    if (name != "index" && name != "indices" && name != "target") continue;
    if (hole.item != Hole::kWhole && (hole.dtype == c10::kBool || hole.dtype == c10::kByte)) continue;
    int64_t size = 0;
    if (hole.item != Hole::kWhole) {
      size = sizeOfSelf(hole.item);
    } else if (name == "target") {
      size = sizeOfSelf(operands[holeNamed("self")].dim() > 1 ? 1 : 0);
    } else if (name == "indices") {
      size = integer("num_weights");
    } else {
      size = baseName == "take" ? operands[holeNamed("self")].numel() : sizeOfSelf(integer("dim"));
    }
    bool wraps = hole.item != Hole::kWhole || baseName == "take" || baseName == "index_fill";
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
