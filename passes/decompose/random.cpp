// Dropout, drawing the very bits that eager's CUDA kernels draw.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

constexpr int64_t kBlockSize = 256;
constexpr int64_t kWordsPerDraw = 4;

/// cuRAND's uniform in (0, 1].
Tensor uniform(const Call& call, ExprRange sizes, ExprRange stream) {
  ImplicitLocOpBuilder& builder = call.builder();
  auto number = [&](StringRef name) { return call[name].value().getDefiningOp<SplatOp>().getValue(); };
  Value bits = PhiloxOp::create(builder, tensorType(sizes, builder.getI32Type()), number("philox_seed"),
                                number("philox_offset"), stream, ValueRange());
  Tensor whole = Tensor(builder, bits, builder.getIntegerType(32, /*isSigned=*/false)).to(builder.getF32Type());
  return fma(whole, whole.constant(0x1p-32), whole.constant(0x1p-33));
}

/// Eager gives each thread of a grid-stride loop its own subsequence, and `width` neighbouring elements a round.
Results dropout(const Call& call) {
  ViewType layout = call.layout("input");
  Tensor x = call["input"].widen();
  Expr count = x.numel();
  std::optional<double> dropped = call.constant("p");
  if (!call.has("philox_seed") || !dropped || *dropped == 1 || (call.has("train") && !call.flag("train"))) return {};
  // Eager has other kernels for inputs that it cannot read as aligned vectors.
  int64_t width = 16 / bytesPerElement(layout.getDtype());
  ViewType output = call.outputs()[0];
  if (width < kWordsPerDraw || !count.isConstant() || !count.exactDiv(width) || !layout.getOffset().exactDiv(width) ||
      layout.getAddress() - layout.getOffset() != output.getAddress()) {
    return {};
  }
  int64_t threads = std::min<int64_t>(llvm::alignTo(count.constantPart(), kBlockSize), call.options().residentThreads);
  Ranges ranges(output.getSizes());
  Expr element = output.getAddress();
  Expr vector = ranges.div(element, width);
  Expr draw =
      ranges.div(vector, threads) * (width / kWordsPerDraw) + ranges.div(ranges.mod(element, width), kWordsPerDraw);
  Tensor random =
      uniform(call, output.getSizes(), {ranges.mod(vector, threads), draw, ranges.mod(element, kWordsPerDraw)});
  auto keep = static_cast<float>(1 - *dropped);
  Tensor kept = random < keep;
  return {x * kept.to(x.dtype()) * (1.0 / keep), kept};
}

}  // namespace

void addRandomRules(Rules& rules) {
  rules["native_dropout"] = dropout;
  rules["native_dropout_backward"] = [](const Call& call) -> Results {
    Tensor grad = call["grad_output"].widen();
    return {grad * call.get("mask", grad.dtype()) * call.get("scale", grad.dtype())};
  };
}

}  // namespace bide::decompose
