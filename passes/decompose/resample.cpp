// Upsampling and adaptive averages, one axis at a time: each output is a weighted sum of a few inputs.
// The backward passes gather too, so they need no atomics and fuse like any other op.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

constexpr int64_t kMaxTaps = 12;

struct Tap {
  Tensor source;
  /// Null for 1.
  Tensor weight;
  /// Null for always.
  Tensor counts;
};

struct Axis {
  int64_t in;
  int64_t out;
  /// The inputs that the outputs at some positions read.
  std::function<SmallVector<Tap>(const Tensor& positions)> taps;
  /// Bounds on those, before they are clamped to the input.
  std::function<std::pair<int64_t, int64_t>(int64_t position)> reach;
  /// The one input that the output at d0 copies, where that is all there is to it.
  std::optional<Expr> copies;
};

/// The sizes of an axis, with the scale that the user gave for it, if any.
struct Extent {
  int64_t in;
  int64_t out;
  std::optional<double> scale;
};

using MakeAxis = std::optional<Axis> (*)(const Call&, const Extent&);

Tensor clamped(const Tensor& index, int64_t size) { return minimum(maximum(index, 0), index.count(size - 1)); }

/// Eager finds the source with floats, and differently from kernel to kernel. Integers do where all of those agree.
template <bool Centered>
std::optional<Axis> nearest(const Call& /*call*/, const Extent& extent) {
  auto [in, out, given] = extent;
  auto source = [=](int64_t i) { return ((2 * i) + (Centered ? 1 : 0)) * in / (2 * out); };
  float shift = Centered ? 0.5F : 0.0F;
  float step = given ? static_cast<float>(1 / *given) : static_cast<float>(in) / static_cast<float>(out);
  double wideStep = given ? 1 / *given : static_cast<double>(in) / static_cast<double>(out);
  float inverse = given ? static_cast<float>(*given) : static_cast<float>(out) / static_cast<float>(in);
  for (int64_t i = 0; i < out; ++i) {
    float position = static_cast<float>(i) + shift;
    auto firstReader = [&](int64_t j) {
      return static_cast<int64_t>(std::ceil((static_cast<float>(j) * inverse) - shift));
    };
    for (double real : {double{position * step}, double{(position * step) - shift + shift}, position * wideStep}) {
      if (std::min(static_cast<int64_t>(real), in - 1) != source(i)) return std::nullopt;
    }
    if (i < firstReader(source(i)) || i >= firstReader(source(i) + 1)) return std::nullopt;
  }
  auto taps = [=](const Tensor& at) -> SmallVector<Tap> {
    return {{apply<arith::DivUIOp>((at + at + (Centered ? 1 : 0)) * at.count(in), at.count(2 * out))}};
  };
  Expr copies = Ranges(Expr(out)).div((Expr::dim(0) * 2 + (Centered ? 1 : 0)) * in, 2 * out);
  return Axis{in, out, taps, [=](int64_t i) { return std::pair(source(i), source(i)); }, copies};
}

SmallVector<Tensor> cubicWeights(const Tensor& t) {
  constexpr double kA = -0.75;
  auto near = [](const Tensor& x) { return ((kA + 2) * x - (kA + 3)) * x * x + 1; };
  auto far = [](const Tensor& x) { return ((kA * x - 5 * kA) * x + 8 * kA) * x - 4 * kA; };
  return {far(t + 1), near(t), near(1 - t), far(2 - t)};
}

template <bool Cubic>
std::optional<Axis> interpolated(const Call& call, const Extent& extent) {
  auto [in, out, given] = extent;
  // Only some of eager's kernels copy an axis that keeps its size, whatever its scale.
  if (in == out && given.value_or(1) != 1) return std::nullopt;
  bool corners = call.flag("align_corners");
  double step = given ? 1 / *given : static_cast<double>(in) / static_cast<double>(out);
  if (corners) step = out > 1 ? static_cast<double>(in - 1) / static_cast<double>(out - 1) : 0;
  Type dtype = widened(call.dtype());
  auto taps = [=](const Tensor& at) {
    Tensor position = at.to(dtype);
    Tensor real = corners ? position * step : fma(position + 0.5, position.constant(step), position.constant(-0.5));
    if (!Cubic) real = maximum(real, 0);
    Tensor whole = minimum(floor(real), real.count(in - 1));
    Tensor t = minimum(real - whole, 1);
    SmallVector<Tap> result;
    for (auto [i, weight] : llvm::enumerate(Cubic ? cubicWeights(t) : SmallVector<Tensor>{1 - t, t})) {
      result.push_back({clamped(whole.to(at.dtype()) + (static_cast<double>(i) - (Cubic ? 1 : 0)), in), weight});
    }
    return result;
  };
  auto reach = [=](int64_t i) {
    double real = corners ? static_cast<double>(i) * step : ((static_cast<double>(i) + 0.5) * step) - 0.5;
    if (!Cubic) real = std::max(real, 0.0);
    double slack = 1e-6 * (std::abs(real) + 1);
    return std::pair(static_cast<int64_t>(std::floor(real - slack)) - (Cubic ? 1 : 0),
                     static_cast<int64_t>(std::floor(real + slack)) + (Cubic ? 2 : 1));
  };
  return Axis{in, out, taps, reach};
}

std::optional<Axis> averaged(const Call& call, const Extent& extent) {
  auto [in, out, given] = extent;
  auto reach = [=](int64_t i) { return std::pair(i * in / out, (((i + 1) * in) - 1) / out); };
  int64_t longest = 0;
  for (int64_t i = 0; i < out; ++i) longest = std::max(longest, reach(i).second - reach(i).first + 1);
  if (longest > kMaxTaps) return std::nullopt;
  Type dtype = widened(call.dtype());
  auto taps = [=](const Tensor& at) {
    Tensor first = apply<arith::DivUIOp>(at * at.count(in), at.count(out));
    Tensor last = apply<arith::DivUIOp>((at + 1) * at.count(in) - 1, at.count(out));
    return llvm::map_to_vector(llvm::seq(longest), [&](int64_t i) {
      Tensor source = first + first.count(i);
      return Tap{minimum(source, last), 1 / (last - first + 1).to(dtype), source <= last};
    });
  };
  return Axis{in, out, taps, reach};
}

Tensor plus(const Tensor& total, const Tensor& term) { return total ? total + term : term; }

Tensor forward(const Tensor& x, int dim, const Axis& axis) {
  Exprs sizes = x.sizes();
  sizes[dim] = axis.out;
  Exprs index = identityIndex(sizes.size());
  index[dim] =
      axis.copies ? Ranges(sizes).substitute(*axis.copies, Expr::dim(dim)) : Expr::dim(static_cast<int>(sizes.size()));
  if (axis.copies) return x.reindex(sizes, index);
  Tensor total;
  for (const Tap& tap : axis.taps(Tensor::index(x.builder(), Expr(axis.out), Expr::dim(0)))) {
    Tensor term = x.reindex(sizes, index, tap.source.along(dim, x.rank())) * tap.weight.along(dim, x.rank());
    total = plus(total, tap.counts ? where(tap.counts.along(dim, x.rank()), term, 0) : term);
  }
  return total;
}

/// Each input looks at a fixed window of outputs round its own place, and sums those that read it.
Tensor backward(const Tensor& grad, int dim, const Axis& axis) {
  int64_t before = 0;
  int64_t after = 0;
  for (int64_t i = 0; i < axis.out; ++i) {
    for (int64_t source : {axis.reach(i).first, axis.reach(i).second}) {
      int64_t place = std::clamp<int64_t>(source, 0, axis.in - 1) * axis.out / axis.in;
      before = std::max(before, place - i);
      after = std::max(after, i - place);
    }
  }
  if (before + after >= 2 * kMaxTaps) return {};
  Exprs sizes = grad.sizes();
  sizes[dim] = axis.in;
  Tensor own = Tensor::index(grad.builder(), Expr(axis.in), Expr::dim(0));
  Tensor total;
  for (int64_t offset = -before; offset <= after; ++offset) {
    Expr reader = Ranges(Expr(axis.in)).div(Expr::dim(0) * axis.out, axis.in) + offset;
    Tensor position = Tensor::index(grad.builder(), Expr(axis.in), reader);
    Tensor weight;
    for (const Tap& tap : axis.taps(clamped(position, axis.out))) {
      Tensor reads = tap.counts ? equal(tap.source, own) & tap.counts : equal(tap.source, own);
      weight = plus(weight, where(reads, tap.weight ? tap.weight : grad.constant(1), 0));
    }
    weight = weight.expand(own.sizes()).along(dim, grad.rank());
    Exprs index = identityIndex(sizes.size());
    index[dim] = Ranges(sizes).substitute(reader, Expr::dim(dim));
    total = plus(total, where(equal(weight, 0), 0, grad.over(grad.constant(0).expand(sizes), index) * weight));
  }
  return total;
}

Rule resample(int axes, MakeAxis makeAxis, bool isBackward) {
  return [=](const Call& call) -> Results {
    Tensor x = call[isBackward ? "grad_output" : "self"].widen();
    if (!x.isFloat()) return {};
    for (int back = 1; back <= axes && x; ++back) {
      auto dim = static_cast<int>(x.rank() - back);
      Expr in = isBackward ? call.sizes()[dim] : x.size(dim);
      Expr out = isBackward ? x.size(dim) : call.sizes()[dim];
      if (!in.isConstant() || !out.isConstant()) return {};
      std::optional<double> scale = call.constant(axes == 1 ? "scales" : std::string("scales_") + "whd"[back - 1]);
      std::optional<Axis> axis =
          makeAxis(call, {in.constantPart(), out.constantPart(), scale > 0 ? scale : std::nullopt});
      if (!axis) return {};
      if (axis->in != axis->out) x = isBackward ? backward(x, dim, *axis) : forward(x, dim, *axis);
    }
    return x ? Results{x} : Results{};
  };
}

}  // namespace

void addResampleRules(Rules& rules) {
  auto add = [&](const std::string& name, int axes, MakeAxis makeAxis) {
    std::string full = name + std::to_string(axes) + "d";
    rules[full] = resample(axes, makeAxis, false);
    rules[full + "_backward"] = resample(axes, makeAxis, true);
  };
  for (int axes : {1, 2, 3}) {
    add("upsample_nearest", axes, nearest<false>);
    add("_upsample_nearest_exact", axes, nearest<true>);
    add(std::array{"upsample_linear", "upsample_bilinear", "upsample_trilinear"}.at(axes - 1), axes,
        interpolated<false>);
    if (axes > 1) add("_adaptive_avg_pool", axes, averaged);
  }
  add("upsample_bicubic", 2, interpolated<true>);
}

}  // namespace bide::decompose
