// Ops that depend on the order along a dimension: short scans, searches, and the few largest elements.
#include <bit>

#include "passes/decompose/shape.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// A scan becomes a reduction for each of its results, which pays only while that is little work.
constexpr int64_t kLongestScan = 16;
constexpr int64_t kMaxScanWork = 1 << 18;
constexpr int64_t kMaxK = 8;
constexpr int64_t kLongestTopRow = 4096;

Rule scan(ReduceKind kind) {
  return [kind](const Call& call) -> Results {
    Tensor x = call.get("self", call.dtype()).widen().atLeast1d();
    int64_t dim = x.wrap(call.integer("dim"));
    if (!x.size(dim).isConstant()) return {};
    if (x.size(dim).estimate() > kLongestScan && (x.numel() * x.size(dim)).estimate() > kMaxScanWork) return {};
    // Eager's CUDA kernels round as they go, which shows in 16 bits; its CPU kernel carries float32 in float64.
    if (call.options().cuda && x.isFloat() && bytesPerElement(call.dtype()) == 2) return {};
    if (!call.options().cuda && call.dtype().isF32()) x = x.to(call.builder().getF64Type());
    Exprs sizes = x.sizes();
    sizes.push_back(x.size(dim));
    Exprs index = identityIndex(x.rank());
    index[dim] = Expr::dim(static_cast<int>(x.rank()));
    Tensor all = x.reindex(sizes, index);
    return {
        where(all.positions(-1) <= all.positions(dim), all, kind == ReduceKind::Sum ? 0 : 1).reduce(kind, x.rank())};
  };
}

Results search(const Call& call, StringRef sequenceName) {
  bool right = call.flag("right") || (call.has("side") && call.text("side") == "right");
  Type dtype = call.promote({sequenceName, "self"});
  Tensor sequence = call.get(sequenceName, dtype);
  if (call.has("sorter") || !sequence.size(-1).isConstant() || sequence.isBool()) return {};
  return {bisect(sequence, call.get("self", dtype).widen(), right)};
}

/// For each column: its bin, or the last one, and whether it is in that.
std::pair<Tensor, Tensor> binsOfColumns(const Call& call, const Expr& columns) {
  Tensor bins = call.get("bins", call.builder().getI64Type());
  Tensor column = Tensor::index(call.builder(), columns, Expr::dim(0));
  Expr last = bins.numel() - 1;
  return {minimum(bisect(bins, column, /*right=*/true), column.count(last)), column < bins.reindex({}, last)};
}

/// On CUDA, the runtime's kernel is faster unless there is something to fuse with.
Results replicate(const Call& call) {
  if (!call["bins"].numel().isConstant() || (call.options().cuda && !isReadInGraph(call))) return {};
  auto [bin, inside] = binsOfColumns(call, call.sizes()[1]);
  return {where(inside, call["x"].reindex(call.sizes(), {Expr::dim(0), Expr::dim(2)}, bin), 0)};
}

/// A GPU would make these additions in any order, and one at a time for each bin.
Results sumBins(const Call& call) {
  if (!call["bins"].numel().isConstant() || call.options().cuda) return {};
  Tensor grad = call["grad"].isFloat() ? call["grad"].widen() : call.get("grad", call.builder().getI32Type());
  auto [bin, inside] = binsOfColumns(call, grad.size(1));
  Exprs strides = contiguousStrides(call.sizes());
  Value sums = PackOp::create(call.builder(), tensorType(product(call.sizes()), signless(grad.dtype())),
                              grad.constant(0).expand(call.sizes()).value(), strides);
  sums = ScatterOp::create(call.builder(), where(inside, grad, 0).value(), sums,
                           ExprRange(dot({Expr::dim(0), Expr::dim(2)}, strides)), bin.expand(grad.sizes()).value(),
                           /*accumulate=*/true);
  return {grad.with(sums)};
}

struct Ranked {
  /// Orders the elements as eager's radix selection does.
  Tensor rank;
  Tensor value;
  Tensor position;
};

void swapIf(const Tensor& condition, Ranked& a, Ranked& b) {
  for (Tensor Ranked::* field : {&Ranked::rank, &Ranked::value, &Ranked::position}) {
    Tensor first = where(condition, b.*field, a.*field);
    b.*field = where(condition, a.*field, b.*field);
    a.*field = first;
  }
}

/// The bitonic network over 32 places with which eager sorts the chosen elements. It decides the order of equal ones.
void sortAsEager(SmallVector<Ranked>& chosen, bool largest) {
  constexpr size_t kPlaces = 32;
  SmallVector<Ranked> places = chosen;
  places.resize(kPlaces);
  for (size_t size = 2; size <= kPlaces; size *= 2) {
    for (size_t stride = size / 2; stride > 0; stride /= 2) {
      for (size_t thread = 0; thread < kPlaces / 2; ++thread) {
        bool direction = size < kPlaces && (thread & (size / 2)) != 0;
        size_t first = (2 * thread) - (thread & (stride - 1));
        Ranked& a = places[first];
        Ranked& b = places[first + stride];
        if (!a.value || !b.value) {
          if (!b.value == direction) std::swap(a, b);
          continue;
        }
        const Tensor& high = largest ? a.value : b.value;
        const Tensor& low = largest ? b.value : a.value;
        Tensor ordered = (high > low) | (isNan(high) & ~isNan(low));
        swapIf(direction ? ordered : ~ordered, a, b);
      }
    }
  }
  chosen.assign(places.begin(), places.begin() + static_cast<ptrdiff_t>(chosen.size()));
}

/// For CUDA alone: on the CPU, the choice among equal elements is the C++ library's.
Results topK(const Call& call) {
  Tensor x = call["self"].widen().atLeast1d();
  int64_t dim = x.wrap(call.integer("dim"));
  int64_t k = call.integer("k");
  if (!call.options().cuda || !x.dtype().isF32() || k > kMaxK || !Ranges().isLess(x.size(dim), kLongestTopRow + 1))
    return {};
  ImplicitLocOpBuilder& builder = call.builder();
  Tensor rank = where(isNan(x), INT32_MAX, ordered(x.bitcast(builder.getI32Type())));
  bool largest = call.flag("largest");
  // The low bits make the keys distinct, and favour the first of equal elements.
  Tensor keys =
      (largest ? rank : ~rank).to(builder.getI64Type()) * kLongestTopRow + (kLongestTopRow - 1 - x.positions(dim));
  Exprs index = identityIndex(x.rank());
  index[dim] = Expr::dim(static_cast<int>(x.rank()));
  SmallVector<Ranked> chosen;
  for (Tensor best; std::cmp_less(chosen.size(), k);) {
    best = (best ? where(keys < best, keys, -0x1p62) : keys).reduce(ReduceKind::Max, dim);
    Tensor position = ~best & best.constant(kLongestTopRow - 1);
    Tensor itsRank = apply<arith::ShRSIOp>(best, best.constant(std::countr_zero(uint64_t{kLongestTopRow})));
    chosen.push_back({itsRank, x.reindex(best.sizes(), index, position), position});
  }
  // Eager collects those that beat the last one, in the order of their positions, and then those that equal it.
  Tensor last = chosen.back().rank;
  for (size_t end = chosen.size() - 1; end > 1; --end) {
    for (size_t i = 0; i + 1 < end; ++i) {
      swapIf((chosen[i + 1].rank > last) & (chosen[i + 1].position < chosen[i].position), chosen[i], chosen[i + 1]);
    }
  }
  if (call.flag("sorted") && k > 1) sortAsEager(chosen, largest);
  Exprs sizes = x.sizes();
  sizes[dim] = k;
  Tensor place = Tensor::index(builder, sizes, Expr::dim(static_cast<int>(dim)));
  Results results{chosen[0].value, chosen[0].position};
  for (int64_t i = 1; i < k; ++i) {
    Tensor here = equal(place, place.count(i));
    results = {where(here, chosen[i].value, results[0]), where(here, chosen[i].position, results[1])};
  }
  return results;
}

}  // namespace

/// Eager's bisection, step for step, so that NaNs and unsorted sequences give its answer too.
Tensor bisect(const Tensor& sequence, const Tensor& value, bool right) {
  Exprs index = identityIndex(sequence.rank());
  index.back() = Expr::dim(static_cast<int>(value.rank()));
  int64_t length = sequence.size(-1).estimate();
  Tensor start = Tensor::index(value.builder(), value.sizes(), 0);
  Tensor end = Tensor::index(value.builder(), value.sizes(), length);
  for (int64_t left = length; left > 0; left /= 2) {
    Tensor middle = apply<arith::ShRSIOp>(start + end, start.constant(1));
    Tensor found = sequence.reindex(value.sizes(), index, minimum(middle, middle.count(length - 1))).widen();
    Tensor goesLeft = (start >= end) | (right ? found > value : found >= value);
    start = where(goesLeft, start, middle + 1);
    end = where(goesLeft, middle, end);
  }
  return start;
}

void addOrderRules(Rules& rules) {
  rules["cumsum"] = scan(ReduceKind::Sum);
  rules["cumprod"] = scan(ReduceKind::Product);
  rules["searchsorted"] = [](const Call& call) { return search(call, "sorted_sequence"); };
  rules["bucketize"] = [](const Call& call) { return search(call, "boundaries"); };
  rules["replicate"] = replicate;
  rules["replicate_backward"] = sumBins;
  rules["topk"] = topK;
}

}  // namespace bide::decompose
