// Random ops, drawing the very bits that eager's CUDA kernels draw.
#include <numbers>

#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

constexpr int64_t kBlockSize = 256;
constexpr int64_t kWordsPerDraw = 4;

/// The uint32 at `stream`: a subsequence, a draw and a word.
Tensor randomWord(const Call& call, ExprRange stream) {
  ImplicitLocOpBuilder& builder = call.builder();
  auto number = [&](StringRef name) { return call[name].value().getDefiningOp<SplatOp>().getValue(); };
  Value bits = PhiloxOp::create(builder, tensorType(call.sizes(), builder.getI32Type()), number("philox_seed"),
                                number("philox_offset"), stream, ValueRange());
  return {builder, bits, builder.getIntegerType(32, /*isSigned=*/false)};
}

/// cuRAND's uniform in (0, top].
Tensor uniform(const Call& call, ExprRange stream, double top = 1) {
  Tensor whole = randomWord(call, stream).to(call.builder().getF32Type());
  return fma(whole, whole.constant(top * 0x1p-32), whole.constant(top * 0x1p-33));
}

int64_t threadsFor(const Call& call, const Expr& count) {
  // With fewer elements than threads, each has the same place in the stream however many threads there are.
  if (!count.isConstant()) return call.options().residentThreads;
  return std::min<int64_t>(static_cast<int64_t>(llvm::alignTo(count.constantPart(), kBlockSize)),
                           call.options().residentThreads);
}

/// Where in the stream each element is, for the kernel behind eager's distributions. It walks the result in the order
/// of memory, and each thread spreads the `values` of one draw over as many rounds of its grid-stride loop.
std::optional<Exprs> streamOf(const Call& call, int64_t values = kWordsPerDraw) {
  ViewType layout = call.outputs()[0];
  Expr count = product(layout.getSizes());
  // Eager splits larger tensors, and draws float64 in another way.
  if (!call.has("philox_seed") || !count.isConstant() || call.dtype().isF64()) return std::nullopt;
  Ranges ranges(layout.getSizes());
  if (!ranges.isLess((layout.getAddress() - layout.getOffset() + 1) * bytesPerElement(call.dtype()), INT32_MAX))
    return std::nullopt;
  SmallVector<int> order = llvm::to_vector(llvm::seq(static_cast<int>(layout.getSizes().size())));
  llvm::stable_sort(
      order, [&](int a, int b) { return layout.getStrides()[a].estimate() > layout.getStrides()[b].estimate(); });
  Expr element = 0;
  for (int dim : order) element = element * layout.getSizes()[dim] + (layout.getSizes()[dim] == 1 ? 0 : Expr::dim(dim));
  int64_t threads = threadsFor(call, count);
  Expr round = ranges.div(element, threads);
  return Exprs{ranges.mod(element, threads), ranges.div(round, values), ranges.mod(round, values)};
}

Results uniformBetween(const Call& call) {
  std::optional<Exprs> stream = streamOf(call);
  if (!stream) return {};
  Tensor from = call.get("from", call.dtype()).widen();
  Tensor to = call.get("to", call.dtype()).widen();
  Tensor value = fma(uniform(call, *stream), (to - from).to(call.dtype()).widen(), from).to(call.dtype()).widen();
  return {where(equal(value, to), from, value)};
}

/// Box and Muller's transform of two words, with the GPU's approximate sine and cosine, as in cuRAND.
Results normal(const Call& call) {
  std::optional<Exprs> stream = streamOf(call);
  if (!stream) return {};
  auto [subsequence, draw, word] = std::tie((*stream)[0], (*stream)[1], (*stream)[2]);
  Expr odd = Ranges(call.sizes()).mod(word, 2);
  Tensor radius = sqrt(-2 * log(uniform(call, {subsequence, draw, word - odd})));
  Tensor angle = uniform(call, {subsequence, draw, word - odd + 1}, static_cast<float>(2 * std::numbers::pi));
  Value sine = math::SinOp::create(call.builder(), angle.value(), arith::FastMathFlags::afn);
  Value cosine = math::CosOp::create(call.builder(), angle.value(), arith::FastMathFlags::afn);
  Tensor unit =
      where(equal(Tensor::index(call.builder(), call.sizes(), odd), 0), angle.with(sine), angle.with(cosine)) * radius;
  return {fma(unit, call.get("std", unit.dtype()), call.get("mean", unit.dtype()))};
}

Results bernoulli(const Call& call) {
  std::optional<Exprs> stream = streamOf(call);
  if (!stream || !call.constant("p")) return {};
  return {uniform(call, *stream) < call.get("p", call.builder().getF32Type())};
}

Results randomInteger(const Call& call) {
  if (!call.has("to") || isa<FloatType>(call.dtype())) return {};
  int64_t from = call.has("from") ? call.integer("from") : 0;
  uint64_t range = static_cast<uint64_t>(call.integer("to")) - static_cast<uint64_t>(from);
  bool wide = range >= uint64_t{1} << 28;
  std::optional<Exprs> stream = streamOf(call, wide ? 2 : kWordsPerDraw);
  if (!stream) return {};
  Type i64 = call.builder().getI64Type();
  auto word = [&](const Expr& which) { return randomWord(call, {(*stream)[0], (*stream)[1], which}); };
  Tensor bits =
      wide ? word((*stream)[2] * 2).to(i64) * 0x1p32 + word((*stream)[2] * 2 + 1).to(i64) : word((*stream)[2]);
  Tensor rest = apply<arith::RemUIOp>(bits, bits.count(static_cast<int64_t>(range))).to(i64);
  return {rest + rest.count(from)};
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
  if (width < kWordsPerDraw || !count.exactDiv(width) || !layout.getOffset().exactDiv(width) ||
      layout.getAddress() - layout.getOffset() != output.getAddress()) {
    return {};
  }
  int64_t threads = threadsFor(call, count);
  Ranges ranges(output.getSizes());
  Expr element = output.getAddress();
  Expr vector = ranges.div(element, width);
  Expr draw =
      ranges.div(vector, threads) * (width / kWordsPerDraw) + ranges.div(ranges.mod(element, width), kWordsPerDraw);
  Tensor random = uniform(call, {ranges.mod(vector, threads), draw, ranges.mod(element, kWordsPerDraw)});
  auto keep = static_cast<float>(1 - *dropped);
  Tensor kept = random < keep;
  return {x * kept.to(x.dtype()) * (1.0 / keep), kept};
}

}  // namespace

void addRandomRules(Rules& rules) {
  rules["uniform"] = uniformBetween;
  rules["normal"] = normal;
  rules["bernoulli"] = bernoulli;
  rules["random"] = randomInteger;
  rules["native_dropout"] = dropout;
  rules["native_dropout_backward"] = [](const Call& call) -> Results {
    Tensor grad = call["grad_output"].widen();
    return {grad * call.get("mask", grad.dtype()) * call.get("scale", grad.dtype())};
  };
}

}  // namespace bide::decompose
