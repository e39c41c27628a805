// Ops that make, copy or rearrange elements.
#include "passes/decompose/shape.h"

using namespace mlir;

namespace bide::decompose {
namespace {

/// Past this many pieces, testing each at every element costs more than a launch for each.
constexpr size_t kMaxOverlaid = 8;
constexpr int64_t kSmallResult = 4096;

/// A loop for a shorter run of elements gains nothing over a mask or a gather.
bool isLongRun(const Expr& length) {
  constexpr int64_t kLongRun = 256;
  return length.estimate() >= kLongRun;
}

Results concatenate(const Call& call) {
  SmallVector<Tensor> pieces = call.list("tensors");
  llvm::erase_if(pieces, [](const Tensor& piece) { return piece.numel() == 0; });
  if (pieces.empty()) return {};
  int64_t dim = pieces[0].wrap(call.integer("dim"));
  bool splitsLongRows = dim == pieces[0].rank() - 1 &&
                        llvm::all_of(pieces, [&](const Tensor& piece) { return isLongRun(piece.size(dim)); });
  return {join(call, pieces, dim, call.sizes(), splitsLongRows && storesPiecesApart(call))};
}

/// Pads each tensor to whole chunks along `dim`, and joins their first chunks, their second chunks and so on.
Results concatenateChunks(const Call& call) {
  SmallVector<Tensor> pieces = call.list("tensors");
  require(!pieces.empty() && call.integer("num_chunks") > 0);
  int64_t dim = pieces[0].wrap(call.integer("dim"));
  Expr chunks = call.integer("num_chunks");
  Expr outer = product(ExprRange(pieces[0].sizes()).take_front(dim));
  Expr width = 0;
  for (Tensor& piece : pieces) {
    Expr inner = product(ExprRange(piece.sizes()).drop_front(dim + 1));
    Expr length = Ranges().ceilDiv(piece.size(dim), chunks) * inner;
    Tensor rows = piece.reshape({outer, piece.size(dim) * inner});
    if (rows.size(1) != length * chunks)
      rows = rows.over(rows.constant(0).expand({outer, length * chunks}), identityIndex(2));
    piece = rows.reshape({outer, chunks, length});
    width += length;
  }
  if (outer * chunks * width != product(call.sizes())) return {};
  return {join(call, pieces, 2, {outer, chunks, width}, storesPiecesApart(call)).reshape(call.sizes())};
}

Results split(const Call& call) {
  Tensor x = call["self"];
  int64_t dim = x.wrap(call.integer("dim"));
  Exprs sizes = x.sizes();
  Exprs index = identityIndex(x.rank());
  Results parts;
  for (int64_t size : call.integers("split_sizes")) {
    sizes[dim] = size;
    parts.push_back(x.reindex(sizes, index));
    index[dim] += size;
  }
  return parts;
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
  // As an index, other rules can recognize it.
  std::optional<double> step = call.has("step") ? call.constant("step") : 1;
  if (!isa<FloatType>(dtype) && call.constant("start") == 0 && step && *step >= 1 && *step <= INT32_MAX)
    return {Tensor::index(builder, product(call.sizes()), Expr::dim(0) * static_cast<int64_t>(*step))};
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
  int64_t last = x.rank() - 1;
  bool cutsRows = sizes[last].isConstant() && isLongRun(sizes[last]) && storesPiecesApart(call);
  int64_t wrapped = 0;
  for (auto [dim, shift] : llvm::zip(dims, call.integers("shifts"))) {
    if (cutsRows && x.wrap(dim) == last) {
      wrapped = llvm::mod(wrapped + (shift % sizes[last].constantPart()), sizes[last].constantPart());
    } else {
      index[x.wrap(dim)] = Ranges(sizes).mod(index[x.wrap(dim)] - shift, x.size(dim));
    }
  }
  if (wrapped == 0) return {x.reindex(sizes, index)};
  auto part = [&](const Expr& start, const Expr& length) {
    Exprs partSizes = sizes;
    partSizes[last] = length;
    index[last] = Expr::dim(static_cast<int>(last)) + start;
    return x.reindex(partSizes, index);
  };
  Expr kept = sizes[last] - wrapped;
  return {join(call, {part(kept, wrapped), part(0, kept)}, last, sizes, /*apart=*/true)};
}

Results repeat(const Call& call) {
  Tensor x = call["self"];
  Exprs sizes(call.sizes());
  Ranges ranges(sizes);
  Exprs index;
  for (auto [dim, size] : llvm::enumerate(x.sizes()))
    index.push_back(ranges.mod(Expr::dim(static_cast<int>(sizes.size() - x.rank() + dim)), size));
  std::optional<Expr> copies = isLongRun(x.size(-1)) ? sizes.back().exactDiv(x.size(-1)) : std::nullopt;
  if (!copies || *copies == 1 || !storesPiecesApart(call)) return {x.reindex(sizes, index)};
  // Each copy of a row is then a row of the kernel, which needs no gather.
  sizes.back() = *copies;
  index.back() = Expr::dim(static_cast<int>(sizes.size()));
  sizes.push_back(x.size(-1));
  return {load(store(x.reindex(sizes, index), contiguousStrides(sizes)), call.builder())};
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
  // Few processors convert vectors of wider integers.
  if (Ranges().isLess(steps, INT32_MAX)) at = at.to(call.builder().getI32Type());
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

bool isReadInGraph(const Call& call) {
  Operation* write = *call.op().getResult(0).user_begin();
  return llvm::any_of(write->getUsers(), [](Operation* user) { return !isa<func::ReturnOp>(user); });
}

bool storesPiecesApart(const Call& call) {
  constexpr int64_t kManyElements = 1 << 18;
  // The pieces are stored in this order.
  bool isContiguous = call.outputs()[0].getStrides() == ExprRange(contiguousStrides(call.sizes()));
  return !call.options().gpu && !call.options().channelsLast && isContiguous &&
         product(call.sizes()).estimate() >= kManyElements;
}

Tensor join(const Call& call, ArrayRef<Tensor> pieces, int64_t dim, ExprRange sizes, bool apart) {
  ImplicitLocOpBuilder& builder = call.builder();
  Type dtype = call.dtype();
  Exprs strides = contiguousStrides(sizes);
  bool overlay = !apart && (pieces.size() <= kMaxOverlaid || product(sizes).estimate() <= kSmallResult);
  Tensor result = pieces[0].constant(0).to(dtype).expand(sizes);
  Value flat = UndefOp::create(builder, tensorType(result.numel(), signless(dtype)));
  Expr start = 0;
  for (const Tensor& piece : pieces) {
    Exprs index = identityIndex(piece.rank());
    if (overlay) {
      index[dim] = index[dim] - start;
      result = piece.to(dtype).over(result, index);
    } else {
      index[dim] += start;
      flat = ScatterOp::create(builder, piece.to(dtype).value(), flat, ExprRange(dot(index, strides)), ValueRange());
    }
    start += piece.size(dim);
  }
  return overlay ? result : result.with(flat).reshape(sizes);
}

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
  rules["_chunk_cat"] = concatenateChunks;
  rules["split_with_sizes_copy"] = split;
  rules["triu"] = triangle(true);
  rules["tril"] = triangle(false);
  rules["flip"] = flip;
  rules["repeat"] = repeat;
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
