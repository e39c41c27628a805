// Gathers and scatters. Every index is checked against the size it selects from.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// How values that meet at one place are combined.
enum class Meeting : uint8_t {
  Overwrite,
  /// Rounding to the tensor's dtype after each addition.
  AddInTurn,
  AddWidely,
  /// For integers of 32 bits or more.
  KeepGreatest,
};

/// Which elements of a tensor an op touches: `index` into it, over a space of `sizes` and the tensors `indices`.
struct Selection {
  Exprs sizes;
  Exprs index;
  SmallVector<Tensor> indices;

  Tensor gather(const Tensor& x) const { return x.reindex(sizes, index, indices); }

  Value scatterInto(Value flat, const Expr& address, const Tensor& values, Meeting meeting) const {
    auto operands = llvm::map_to_vector(indices, [&](const Tensor& tensor) { return tensor.expand(sizes).value(); });
    return ScatterOp::create(values.builder(), values.expand(sizes).value(), flat, ExprRange(address), operands,
                             meeting != Meeting::Overwrite, meeting == Meeting::KeepGreatest);
  }

  Tensor scatter(const Tensor& base, const Tensor& values, Meeting meeting, ViewType layout = {}) const {
    ImplicitLocOpBuilder& builder = base.builder();
    Exprs shape = base.sizes();
    bool keepsLayout = layout && layout.getSizes() == ExprRange(shape) && layout.covers(base.numel());
    Exprs strides = keepsLayout ? Exprs(layout.getStrides()) : contiguousStrides(shape);
    Value flat = PackOp::create(builder, tensorType(base.numel(), signless(base.dtype())), base.value(), strides);
    flat = scatterInto(flat, dot(index, strides), values.to(base.dtype()), meeting);
    Expr address = ViewType::get(builder.getContext(), base.dtype(), shape, strides, 0).getAddress();
    return base.with(flat).reindex(shape, address);
  }
};

/// x[..., index[i], ...], for a vector of indices.
Selection slices(const Call& call, const Tensor& x, bool wrapNegative = false) {
  int64_t dim = x.wrap(call.integer("dim"));
  Tensor index = call.checked(call["index"], x.size(dim), wrapNegative);
  Selection selection{.sizes = x.sizes(), .index = identityIndex(x.rank()), .indices = {index.along(dim, x.rank())}};
  selection.sizes[dim] = index.numel();
  selection.index[dim] = Expr::dim(x.rank());
  return selection;
}

/// x[i, index[i, j, k], k], for indices of the same rank.
Selection elements(const Call& call, const Tensor& x) {
  int64_t dim = x.wrap(call.integer("dim"));
  Tensor index = call.checked(call["index"], x.size(dim)).atLeast1d();
  Selection selection{.sizes = index.sizes(), .index = identityIndex(x.rank()), .indices = {index}};
  selection.index[dim] = Expr::dim(x.rank());
  return selection;
}

/// NumPy's advanced indexing. The indexed dimensions stay in place if they are adjacent, and go first otherwise.
std::optional<Selection> advanced(const Call& call, const Tensor& x) {
  SmallVector<Tensor> given = call.list("indices");
  given.resize(x.rank());
  Dims indexed;
  SmallVector<Tensor> indices;
  for (auto [dim, index] : llvm::enumerate(given)) {
    if (!index) continue;
    if (index.isUnsigned()) return std::nullopt;
    indexed.push_back(static_cast<int64_t>(dim));
    indices.push_back(call.checked(index, x.size(indexed.back()), /*wrapNegative=*/true));
  }
  if (indices.empty()) return std::nullopt;
  Exprs common = sizesOf(broadcast(indices)[0]);
  int64_t place = std::cmp_equal(indexed.back() - indexed.front() + 1, indexed.size()) ? indexed.front() : 0;
  Selection selection;
  selection.index.resize(x.rank());
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    if (dim == place) llvm::append_range(selection.sizes, common);
    if (given[dim]) continue;
    selection.index[dim] = Expr::dim(static_cast<int>(selection.sizes.size()));
    selection.sizes.push_back(x.size(dim));
  }
  for (auto [dim, index] : llvm::zip(indexed, indices)) {
    Exprs padded = index.sizes();
    padded.append(selection.sizes.size() - place - common.size(), 1);
    selection.index[dim] = Expr::dim(static_cast<int>(selection.sizes.size() + selection.indices.size()));
    selection.indices.push_back(index.reshape(padded));
  }
  return selection;
}

Results update(const Call& call, const Selection& selection, const Tensor& values, Meeting meeting) {
  Tensor base = call["self"].atLeast1d();
  Tensor target = meeting == Meeting::AddWidely ? base.widen() : base;
  // GPUs have no atomic additions of fewer than 32 bits of integer.
  bool adds = meeting != Meeting::Overwrite;
  if (adds && !base.isFloat() && bytesPerElement(base.dtype()) < 4) target = base.to(call.builder().getI32Type());
  // An update of a view goes straight into the buffer, and leaves the view's other elements alone.
  auto view = target.value().getDefiningOp<ExtractOp>();
  ArrayRef<int32_t> mutated = call.op().getMutated();
  if (view && mutated.size() == 1 && call.op().getInputs()[mutated[0]] == view &&
      getElementTypeOrSelf(view.getSource()) == signless(base.dtype()) &&
      !view.getLayout().covers(numelOf(view.getSource()))) {
    ViewType layout = view.getLayout();
    Expr address = dot(selection.index, layout.getStrides()) + layout.getOffset();
    Value flat = selection.scatterInto(view.getSource(), address, values.to(base.dtype()), meeting);
    return {base.with(ExtractOp::create(call.builder(), view.getType(), flat, layout))};
  }
  return {selection.scatter(target, values.to(base.dtype()), meeting, call.outputs()[0])};
}

/// It may be larger than the indices.
Tensor sourceOf(const Call& call, const Selection& selection) {
  return call["src"].atLeast1d().reindex(selection.sizes, identityIndex(selection.sizes.size()));
}

Results scatter(const Call& call, bool accumulate) {
  if (call.has("reduce") && call.text("reduce") != "add") return {};
  Selection selection = elements(call, call["self"].atLeast1d());
  Tensor values = call.has("value") ? call["value"] : sourceOf(call, selection);
  if (!accumulate && !call.has("reduce")) return update(call, selection, values, Meeting::Overwrite);
  // A GPU adds a lone 16-bit float by compare-and-swap, which soon costs more than a wider copy of the tensor does.
  constexpr int64_t kMinValues = 1 << 18;
  int64_t count = product(selection.sizes).estimate();
  bool addsManyAlone = count >= std::max(kMinValues, call["self"].numel().estimate() / 4) &&
                       call.layout("index").getStrides().back() != 0;
  return update(call, selection, values,
                call.options().cuda && !addsManyAlone ? Meeting::AddInTurn : Meeting::AddWidely);
}

/// Atomic maxima exist only for integers. NaN beats every number.
Tensor scatterExtreme(const Call& call, const Selection& selection, const Tensor& base, const Tensor& values,
                      bool least) {
  Type dtype = base.widen().dtype();
  Type integer = call.builder().getIntegerType(bytesPerElement(dtype) == 8 ? 64 : 32);
  auto keyOf = [&](const Tensor& x) {
    if (!x.isFloat()) return least ? ~x.to(integer) : x.to(integer);
    Tensor wide = least ? -x.widen() : x.widen();
    // Not `abs`, which on a GPU leaves a float64 NaN its sign.
    return ordered(where(isNan(wide), std::numeric_limits<double>::quiet_NaN(), wide).bitcast(integer));
  };
  Tensor keys = selection.scatter(keyOf(base), keyOf(values), Meeting::KeepGreatest, call.outputs()[0]);
  if (!base.isFloat()) return least ? ~keys : keys;
  return least ? -ordered(keys).bitcast(dtype) : ordered(keys).bitcast(dtype);
}

/// Products, and sums that eager rounds in 16 bits or floors, keep their eager kernels.
Results scatterReduce(const Call& call, const Selection& selection, const Tensor& values) {
  Tensor self = call["self"].atLeast1d();
  StringRef kind = call.text("reduce");
  bool includesSelf = call.flag("include_self");
  if (self.isBool()) return {};
  if (kind == "amax" || kind == "amin" || kind == "max" || kind == "min") {
    // Any of the values that come to a place serves as its start.
    Tensor start = includesSelf ? self : selection.scatter(self, values, Meeting::Overwrite, call.outputs()[0]);
    return {scatterExtreme(call, selection, start, values, kind.ends_with("min"))};
  }
  bool averages = kind == "mean";
  if ((kind != "sum" && !averages) || bytesPerElement(self.dtype()) < 4 || (averages && !self.isFloat())) return {};
  if (includesSelf && !averages) return update(call, selection, values, Meeting::AddInTurn);
  // There is one count for all the elements that share their indices.
  Selection counted = selection;
  Exprs places = self.sizes();
  if (call.has("source")) {
    for (auto [dim, index] : llvm::enumerate(counted.index)) {
      if (index != Expr::dim(static_cast<int>(dim))) continue;
      places[dim] = counted.sizes[dim] = 1;
      index = 0;
    }
  }
  Tensor none = Tensor::index(call.builder(), places, 0).to(call.builder().getI32Type());
  Tensor counts = counted.scatter(none, none.constant(1), Meeting::AddInTurn);
  Tensor start = includesSelf ? self : where(equal(counts, 0), self, 0);
  Tensor sums = selection.scatter(start, values, Meeting::AddInTurn, call.outputs()[0]);
  return {averages ? sums / maximum(counts + (includesSelf ? 1 : 0), 1).to(sums.dtype()) : sums};
}

Results indexPut(const Call& call) {
  Tensor x = call["self"];
  Tensor values = call["values"];
  if (std::optional<Selection> selection = advanced(call, x)) {
    Exprs sizes = values.sizes();
    if (sizes.size() > selection->sizes.size())
      values = values.reshape(ExprRange(sizes).take_back(selection->sizes.size()));
    if (!call.flag("accumulate")) return update(call, *selection, values, Meeting::Overwrite);
    return update(call, *selection, values, call.options().cuda ? Meeting::AddWidely : Meeting::AddInTurn);
  }
  // One value for all that a mask selects.
  SmallVector<Tensor> indices = call.list("indices");
  auto isGiven = [](const Tensor& index) { return static_cast<bool>(index); };
  if (llvm::count_if(indices, isGiven) != 1 || values.numel() != 1) return {};
  const Tensor* mask = llvm::find_if(indices, isGiven);
  Exprs sizes = mask->sizes();
  sizes.append(x.rank() - mask->rank() - (mask - indices.begin()), 1);
  values = values.reshape({}).to(x.dtype());
  if (call.flag("accumulate")) values = (x.widen() + values.widen()).to(x.dtype());
  return {where(mask->to(call.builder().getI1Type()).reshape(sizes), values, x)};
}

/// Adds each row of `grad` to the row of the table that it was read from.
Results addToRows(const Call& call, Tensor grad) {
  Tensor rows = call.get("indices", call.builder().getI64Type()).along(0, 2);
  if (int64_t padding = call.integer("padding_idx"); padding >= 0)
    grad = where(equal(rows, rows.count(padding)), 0, grad);
  Selection selection{
      .sizes = grad.sizes(), .index = {Expr::dim(2), Expr::dim(1)}, .indices = {call.checked(rows, call.sizes()[0])}};
  return {selection.scatter(grad.constant(0).expand(call.sizes()), grad, Meeting::AddInTurn)};
}

Results embeddingBackward(const Call& call) {
  if (call.flag("scale_grad_by_freq")) return {};
  return addToRows(call, call["grad_output"].widen().reshape({call["indices"].numel(), call.sizes()[1]}));
}

/// The mode of an embedding bag that comes after the sum, and before the maximum.
constexpr int64_t kMean = 1;

/// The length of all bags, if the graph has made their offsets as a range. `F.embedding_bag` does so for a matrix.
std::optional<Expr> commonBagLength(const Call& call) {
  auto read = call["offsets"].value().getDefiningOp<ExtractOp>();
  auto write = read ? read.getSource().getDefiningOp<InsertOp>() : InsertOp();
  if (!write || write.getLayout() != read.getLayout() || call.flag("include_last_offset")) return std::nullopt;
  Value offsets = write.getValue();
  if (auto narrowed = offsets.getDefiningOp<arith::TruncIOp>()) offsets = narrowed.getIn();
  auto range = offsets.getDefiningOp<IndexOp>();
  if (!range || !range.getIndices().empty() || call["indices"].rank() != 1) return std::nullopt;
  std::optional<Expr> length = range.getIndex()[0].strideOf(0);
  if (!length || range.getIndex()[0] != Expr::dim(0) * *length) return std::nullopt;
  return call["offsets"].numel() * *length == call["indices"].numel() ? length : std::nullopt;
}

/// Adds up a bag's rows one after the other, as eager does. Long bags and bags of several lengths keep its kernel,
/// since a generated loop cannot take its length from memory.
Results embeddingBag(const Call& call) {
  int64_t longest = call.options().gpu ? 32 : 16;
  std::optional<Expr> length = commonBagLength(call);
  int64_t mode = call.integer("mode");
  if (!length || !Ranges().isLess(*length, longest + 1) || mode > kMean) return {};
  Tensor table = call["weight"].widen();
  Tensor indices = call.checked(call["indices"], table.size(0));
  Expr bags = call["offsets"].numel();
  int64_t padding = call.integer("padding_idx");
  Tensor sums = table.constant(0);
  Tensor counts = indices.count(*length);
  for (int64_t member = 0; member < length->estimate(); ++member) {
    auto of = [&](const Tensor& each) { return each.reindex({bags, 1}, Expr::dim(0) * *length + member); };
    Tensor row = of(indices);
    Tensor values = table.reindex({bags, table.size(1)}, {Expr::dim(2), Expr::dim(1)}, row);
    Tensor next =
        call.has("per_sample_weights") ? fma(values, of(call["per_sample_weights"].widen()), sums) : sums + values;
    if (padding >= 0) {
      Tensor isPadding = equal(row, row.count(padding));
      next = where(isPadding, sums, next);
      counts = counts - isPadding.to(counts.dtype());
    }
    sums = next;
  }
  Tensor owners = Tensor::index(call.builder(), indices.numel(), Ranges(indices.numel()).div(Expr::dim(0), *length));
  // The CPU's kernel counts only for a mean, and returns its counts twice.
  Tensor sizes = mode == kMean || call.options().cuda ? counts : counts.constant(0);
  return {mode == kMean ? sums / maximum(counts, 1).to(table.dtype()) : sums, owners, sizes, sizes};
}

Results embeddingBagBackward(const Call& call) {
  Type i64 = call.builder().getI64Type();
  Expr count = call["indices"].numel();
  Tensor grad = call["grad"].widen();
  if (call.flag("scale_grad_by_freq") || call.integer("mode") > kMean || count == 0 || grad.numel() == 0) return {};
  Tensor bag = call.get("offset2bag", i64);
  // The CPU's forward pass can do without the bag of each index.
  if (bag.numel() != count) {
    if (!call["offsets"].numel().isConstant()) return {};
    bag = bisect(call.get("offsets", i64), Tensor::index(call.builder(), count, Expr::dim(0)), /*right=*/true) - 1;
  }
  bag = bag.along(0, 2);
  Tensor inside = minimum(maximum(bag, 0), bag.count(grad.size(0) - 1));
  Tensor rows = grad.reindex({count, grad.size(1)}, {Expr::dim(2), Expr::dim(1)}, inside);
  if (call.integer("mode") == kMean)
    rows = rows / maximum(call.get("bag_size", grad.dtype()).reindex({count, 1}, Expr::dim(2), inside), 1);
  if (call.has("per_sample_weights") && call["per_sample_weights"].numel() != 0)
    rows = rows * call.get("per_sample_weights", grad.dtype()).along(0, 2);
  return addToRows(call, where(equal(bag, inside), rows, 0));
}

/// With the arithmetic of eager's CUDA kernel.
Results histogram(const Call& call) {
  Type i64 = call.builder().getI64Type();
  Tensor x = call["self"].isFloat() ? call["self"] : call.get("self", i64);
  double low = call.constant("min").value_or(0);
  double high = call.constant("max").value_or(0);
  // Past this, the atomics on a few bins are slower than eager's, which are in shared memory.
  constexpr int64_t kMaxElements = 1 << 16;
  if (!call.options().cuda || bytesPerElement(call.dtype()) < 4 || x.numel().estimate() > kMaxElements ||
      (!x.isFloat() && std::trunc(low) >= std::trunc(high)))
    return {};
  Tensor least = call.get("min", x.dtype());
  Tensor greatest = call.get("max", x.dtype());
  Tensor counts = (x >= least) & (x <= greatest);
  Tensor scaled = where(counts, x - least, 0) * x.count(call.sizes()[0]);
  Tensor bin = x.isFloat() ? (scaled / (greatest - least)).to(i64) : apply<arith::DivSIOp>(scaled, greatest - least);
  Selection selection{.sizes = x.sizes(),
                      .index = {Expr::dim(static_cast<int>(x.rank()))},
                      .indices = {minimum(maximum(bin, 0), bin.count(call.sizes()[0] - 1))}};
  return {selection.scatter(call["self"].constant(0).expand(call.sizes()), counts, Meeting::AddInTurn)};
}

}  // namespace

void addIndexingRules(Rules& rules) {
  rules["index_select"] = rules["valid_bins"] = rules["valid_repeats"] = [](const Call& call) -> Results {
    Tensor x = call["self"].atLeast1d();
    return {slices(call, x).gather(x)};
  };
  rules["gather"] = [](const Call& call) -> Results {
    Tensor x = call["self"].atLeast1d();
    return {elements(call, x).gather(x)};
  };
  rules["index"] = [](const Call& call) -> Results {
    std::optional<Selection> selection = advanced(call, call["self"]);
    return selection ? Results{selection->gather(call["self"])} : Results{};
  };
  rules["take"] = [](const Call& call) -> Results {
    Tensor x = call["self"];
    Tensor index = call.checked(call["index"], x.numel(), /*wrapNegative=*/true);
    return {x.reshape(x.numel()).reindex(index.sizes(), Expr::dim(index.rank()), index)};
  };
  rules["scatter"] = [](const Call& call) { return scatter(call, false); };
  rules["scatter_add"] = [](const Call& call) { return scatter(call, true); };
  rules["index_put"] = rules["_index_put_impl"] = indexPut;
  rules["index_add"] = [](const Call& call) {
    Selection selection = slices(call, call["self"].atLeast1d());
    Tensor source = call["source"].reshape(selection.sizes).widen();
    // These are the calls that eager's CPU kernel passes on to scatter_add.
    int64_t rank = source.rank();
    int64_t dim = source.wrap(call.integer("dim"));
    bool addsWidely = !call.options().cuda && rank > 1 && (dim == 0 || dim == rank - 1) &&
                      call["index"].dtype().isInteger(64) && call.constant("alpha") == 1;
    return update(call, selection, source * call.get("alpha", call.dtype()).widen(),
                  addsWidely ? Meeting::AddWidely : Meeting::AddInTurn);
  };
  rules["index_copy"] = [](const Call& call) {
    Selection selection = slices(call, call["self"].atLeast1d());
    return update(call, selection, call["source"].reshape(selection.sizes), Meeting::Overwrite);
  };
  rules["index_fill"] = [](const Call& call) {
    return update(call, slices(call, call["self"].atLeast1d(), /*wrapNegative=*/true), call["value"],
                  Meeting::Overwrite);
  };
  rules["embedding_dense_backward"] = embeddingBackward;
  rules["_embedding_bag"] = rules["_embedding_bag_forward_only"] = embeddingBag;
  rules["_embedding_bag_backward"] = embeddingBagBackward;
  rules["scatter_reduce"] = [](const Call& call) {
    Selection selection = elements(call, call["self"].atLeast1d());
    return scatterReduce(call, selection, sourceOf(call, selection));
  };
  rules["index_reduce"] = [](const Call& call) {
    Selection selection = slices(call, call["self"].atLeast1d());
    return scatterReduce(call, selection, call["source"].reshape(selection.sizes));
  };
  rules["histc"] = histogram;
}

}  // namespace bide::decompose
