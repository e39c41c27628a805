// Ops that make, copy or rearrange elements.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// Past this many pieces, testing each at every element costs more than a launch for each.
constexpr size_t kMaxOverlaid = 8;
constexpr int64_t kSmallResult = 4096;

Results concatenate(const Call& call) {
  SmallVector<Tensor> pieces = call.list("tensors");
  llvm::erase_if(pieces, [](const Tensor& piece) { return piece.numel() == 0; });
  if (pieces.empty()) return {};
  int64_t dim = pieces[0].wrap(call.integer("dim"));
  Exprs strides = contiguousStrides(call.sizes());
  bool overlay = pieces.size() <= kMaxOverlaid || product(call.sizes()).estimate() <= kSmallResult;
  Tensor result = pieces[0].constant(0).to(call.dtype()).expand(call.sizes());
  Value flat = UndefOp::create(call.builder(), tensorType(result.numel(), signless(call.dtype())));
  Expr start = 0;
  for (const Tensor& piece : pieces) {
    Exprs index = identityIndex(piece.rank());
    if (overlay) {
      index[dim] = index[dim] - start;
      result = piece.to(call.dtype()).over(result, index);
    } else {
      index[dim] += start;
      flat = ScatterOp::create(call.builder(), piece.to(call.dtype()).value(), flat, ExprRange(dot(index, strides)),
                               ValueRange());
    }
    start += piece.size(dim);
  }
  return {overlay ? result : result.with(flat).reshape(call.sizes())};
}

Results arange(const Call& call) {
  ImplicitLocOpBuilder& builder = call.builder();
  Type dtype = builder.getI64Type();
  if (isa<FloatType>(call.dtype())) {
    // Eager's CPU kernel steps from the start of each vector, which rounds in a way that only whole numbers hide.
    auto whole = [&](StringRef name) { return std::fmod(call.constant(name).value_or(0), 1) == 0; };
    bool exact = whole("start") && whole("step") && bytesPerElement(call.dtype()) > 2;
    if (!call.options().cuda && !exact) return {};
    dtype = call.options().cuda ? widened(call.dtype()) : builder.getF64Type();
  }
  Tensor positions = Tensor::index(builder, product(call.sizes()), Expr::dim(0)).to(dtype);
  return {fma(positions, call.get("step", dtype, 1), call.get("start", dtype))};
}

Rule triangle(bool upper) {
  return [upper](const Call& call) -> Results {
    Tensor x = call["self"];
    Tensor offset = x.positions(-1) - x.positions(-2);
    Tensor diagonal = offset.count(call.integer("diagonal"));
    return {where(upper ? offset >= diagonal : offset <= diagonal, x, 0)};
  };
}

Results flip(const Call& call) {
  Tensor x = call["self"].atLeast1d();
  Exprs index = identityIndex(x.rank());
  for (int64_t dim : call.integers("dims")) index[x.wrap(dim)] = x.size(dim) - 1 - index[x.wrap(dim)];
  return {x.reindex(x.sizes(), index)};
}

Results roll(const Call& call) {
  Tensor x = call["self"].atLeast1d();
  Dims dims = call.integers("dims");
  if (dims.empty()) {
    x = x.reshape(x.numel());
    dims = {0};
  }
  Exprs sizes = x.sizes();
  Exprs index = identityIndex(x.rank());
  for (auto [dim, shift] : llvm::zip(dims, call.integers("shifts"))) {
    index[x.wrap(dim)] = Ranges(sizes).mod(index[x.wrap(dim)] - shift, x.size(dim));
  }
  return {x.reindex(sizes, index)};
}

Results linspace(const Call& call) {
  if (!isa<FloatType>(call.dtype()) || bytesPerElement(call.dtype()) == 2 || !call.isNumber("start") ||
      !call.isNumber("end"))
    return {};
  Tensor start = call.get("start", call.dtype());
  Tensor end = call.get("end", call.dtype());
  Expr steps = product(call.sizes());
  if (steps == 1) return {start};
  // Each half counts from its own end, so that both ends are exact.
  Tensor step = (end - start) / start.count(steps - 1);
  Tensor at = Tensor::index(call.builder(), steps, Expr::dim(0));
  Tensor fromEnd = (at.count(steps - 1) - at).to(call.dtype());
  return {
      where(at < at.count(Ranges().div(steps, 2)), fma(step, at.to(call.dtype()), start), fma(-step, fromEnd, end))};
}

Results channelShuffle(const Call& call) {
  Tensor x = call["self"];
  Ranges ranges(call.sizes());
  Expr groups = call.integer("groups");
  Exprs index = identityIndex(x.rank());
  index[1] = ranges.mod(index[1], groups) * ranges.div(x.size(1), groups) + ranges.div(index[1], groups);
  return {x.reindex(call.sizes(), index)};
}

Results pixelShuffle(const Call& call) {
  Tensor x = call["self"];
  Ranges ranges(call.sizes());
  Expr factor = call.integer("upscale_factor");
  Exprs index = identityIndex(x.rank());
  Expr* last = index.end() - 3;
  last[0] = (last[0] * factor + ranges.mod(last[1], factor)) * factor + ranges.mod(last[2], factor);
  last[1] = ranges.div(last[1], factor);
  last[2] = ranges.div(last[2], factor);
  return {x.reindex(call.sizes(), index)};
}

Results pixelUnshuffle(const Call& call) {
  Tensor x = call["self"];
  Ranges ranges(call.sizes());
  Expr factor = call.integer("downscale_factor");
  Exprs index = identityIndex(x.rank());
  Expr* last = index.end() - 3;
  last[1] = last[1] * factor + ranges.mod(ranges.div(last[0], factor), factor);
  last[2] = last[2] * factor + ranges.mod(last[0], factor);
  last[0] = ranges.div(last[0], factor * factor);
  return {x.reindex(call.sizes(), index)};
}

}  // namespace

void addShapeRules(Rules& rules) {
  rules["clone"] = [](const Call& call) -> Results { return {call["self"]}; };
  rules["copy"] = [](const Call& call) -> Results { return {call["src"].expand(call.sizes())}; };
  rules["fill"] = [](const Call& call) -> Results { return {call["value"]}; };
  rules["zero"] = [](const Call& call) -> Results { return {call["self"].constant(0)}; };
  rules["arange"] = arange;
  rules["eye"] = [](const Call& call) -> Results {
    return {equal(Tensor::index(call.builder(), call.sizes(), Expr::dim(0) - Expr::dim(1)), 0)};
  };
  rules["cat"] = concatenate;
  rules["triu"] = triangle(true);
  rules["tril"] = triangle(false);
  rules["flip"] = flip;
  rules["repeat"] = [](const Call& call) -> Results {
    Tensor x = call["self"];
    Ranges ranges(call.sizes());
    Exprs index;
    for (auto [dim, size] : llvm::enumerate(x.sizes()))
      index.push_back(ranges.mod(Expr::dim(static_cast<int>(call.sizes().size() - x.rank() + dim)), size));
    return {x.reindex(call.sizes(), index)};
  };
  rules["roll"] = roll;
  rules["pixel_shuffle"] = pixelShuffle;
  rules["pixel_unshuffle"] = pixelUnshuffle;
  rules["narrow_copy"] = [](const Call& call) -> Results {
    Tensor x = call["self"];
    int64_t dim = x.wrap(call.integer("dim"));
    Exprs index = identityIndex(x.rank());
    index[dim] += call.integer("start") + (call.integer("start") < 0 ? x.size(dim) : 0);
    return {x.reindex(call.sizes(), index)};
  };
  rules["linspace"] = linspace;
  rules["channel_shuffle"] = channelShuffle;
}

}  // namespace bide::decompose
