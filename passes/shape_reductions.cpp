#include "mlir/IR/Matchers.h"
#include "passes/decompose/tensor.h"
#include "passes/layout_analysis.h"
#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_SHAPEREDUCTIONS
#include "passes/passes.h.inc"

namespace {

constexpr int64_t kLongestUnrolled = 4;
/// Pieces of a split row start on 16 bytes whatever the dtype.
constexpr int64_t kPieceAlignment = 16;
/// A chunk may be this many times larger or smaller than the best, to divide the rows evenly.
constexpr int64_t kChunkLatitude = 4;
/// Fewer neighbouring elements than this waste much of what is fetched for them.
constexpr int64_t kShortestRun = 64;

/// Builds reductions over matrices. Each method returns a vector of the elements that are kept.
class Shaper {
 public:
  Shaper(ImplicitLocOpBuilder& builder, ReduceKind kind, int64_t smCount)
      : builder_(builder), kind_(kind), smCount_(smCount) {}

  Value reindex(Value source, ExprRange sizes, ExprRange index) {
    return builder_.createOrFold<ReindexOp>(tensorType(sizes, getElementTypeOrSelf(source)), source, index,
                                            ValueRange());
  }

  /// Reduces each row of `matrix`, whose elements are adjacent along the rows or else along the columns.
  Value reduce(Value matrix, bool adjacentInRow) {
    Exprs sizes = sizesOf(matrix);
    if (sizes[1].isConstant() && sizes[1].constantPart() <= kLongestUnrolled) return unroll(matrix);
    if (!adjacentInRow && sizes[0] != 1) {
      if (int64_t chunk = rowsPerChunk(sizes[1].estimate(), sizes[0].estimate()); chunk != 0 && !finishing_) {
        return reduceInChunks(matrix, chunk);
      }
      if (smCount_ != 0) return reduceRows(matrix);
    }
    int64_t piece = pieceLength(sizes[0].estimate(), sizes[1].estimate());
    return piece != 0 ? reduceInPieces(matrix, piece) : reduceRows(matrix);
  }

  /// Reduces each run of `run` rows of `matrix`, as in a mean over the positions of each channels-last image. A column
  /// reduction does that in the order of memory, if its chunks divide the runs. Null if none of a good size does.
  Value reduceRuns(function_ref<Value()> matrix, const Expr& runs, int64_t run, const Expr& columns) {
    int64_t wanted = rowsPerChunk((runs * run).estimate(), columns.estimate());
    int64_t chunk = 0;
    auto distance = [&](int64_t rows) {
      return std::abs(std::log(static_cast<double>(rows) / static_cast<double>(wanted)));
    };
    for (int64_t rows = std::max<int64_t>(wanted / kChunkLatitude, 1); rows <= wanted * kChunkLatitude; ++rows) {
      if (run % rows == 0 && rows > kLongestUnrolled && (chunk == 0 || distance(rows) < distance(chunk))) chunk = rows;
    }
    if (chunk == 0) return {};
    Value source = matrix();
    int64_t chunks = run / chunk;
    Type type = tensorType(runs * chunks * columns, getElementTypeOrSelf(source));
    Value partial = PartialReduceOp::create(builder_, type, kind_, source, chunk);
    if (chunks == 1) return partial;
    finishing_ = true;
    Exprs sizes{runs * columns, chunks};
    Ranges ranges(sizes);
    Expr first = ranges.div(Expr::dim(0), columns) * chunks * columns + ranges.mod(Expr::dim(0), columns);
    return reduce(reindex(partial, sizes, first + Expr::dim(1) * columns), false);
  }

  Value reduceRows(Value matrix) {
    return ReduceOp::create(builder_, tensorType(sizesOf(matrix)[0], getElementTypeOrSelf(matrix)), kind_, matrix, 1);
  }

 private:
  Value identity(ExprRange sizes, Type element) {
    Value number = arith::ConstantOp::create(builder_, identityOf(kind_, element));
    return SplatOp::create(builder_, tensorType(sizes, element), number);
  }

  Value unroll(Value matrix) {
    Exprs sizes = sizesOf(matrix);
    // Starting from the identity, as eager does, turns a sum of negative zeros positive.
    Value result = identity(sizes[0], getElementTypeOrSelf(matrix));
    for (int64_t column = 0; column < sizes[1].constantPart(); ++column) {
      result = combine(builder_, kind_, result, reindex(matrix, sizes[0], {Expr::dim(0), column}));
    }
    return result;
  }

  /// How many of `rows` adjacent rows each partial result of a column reduction covers; 0 for no partial results.
  int64_t rowsPerChunk(int64_t rows, int64_t columns) const {
    if (smCount_ == 0) return columns < 8 ? 0 : std::clamp<int64_t>(32768 / columns, 64, 512);
    if (rows < 256 || (rows <= 1024 && rows * columns < (1 << 20))) return 0;
    // Two blocks for each SM keep memory busy. More even out their loads, and leave more partial results.
    int64_t most = std::clamp(rows * columns >> 18, 2 * smCount_, 8 * smCount_);
    int64_t chunks = std::clamp((1 << 20) / columns, 2 * smCount_, most);
    return static_cast<int64_t>(llvm::alignTo(
        std::max({llvm::divideCeilSigned(rows, chunks), 8192 / columns, columns > 16384 ? 32L : 16L}), 8));
  }

  Value reduceInChunks(Value matrix, int64_t chunk) {
    Exprs sizes = sizesOf(matrix);
    Expr chunks = Ranges().ceilDiv(sizes[1], chunk);
    Value columns = reindex(matrix, {sizes[1], sizes[0]}, {Expr::dim(1), Expr::dim(0)});
    Type type = tensorType(chunks * sizes[0], getElementTypeOrSelf(matrix));
    Value partial = PartialReduceOp::create(builder_, type, kind_, columns, chunk);
    if (chunks == 1) return partial;
    finishing_ = smCount_ != 0 || !chunks.isConstant();
    return reduce(reindex(partial, {sizes[0], chunks}, Expr::dim(1) * sizes[0] + Expr::dim(0)), false);
  }

  /// The length of the pieces that a row is split into; 0 to leave it whole.
  int64_t pieceLength(int64_t rows, int64_t length) const {
    bool fewRows = rows < (smCount_ == 0 ? 8 : smCount_ * 3 / 2);
    // On a CPU, very long rows are split for accuracy as well.
    if (length <= 32768 || (!fewRows && (smCount_ != 0 || length <= 131072))) return 0;
    int64_t target = smCount_ == 0 ? 16384 : std::clamp<int64_t>(rows * length / (8 * smCount_), 4096, 16384);
    target = static_cast<int64_t>(llvm::alignTo(target, kPieceAlignment));
    // A length that divides the row needs no padding, which keeps the step fusable with its producers.
    for (int64_t distance = 0; distance <= target / 2; distance += kPieceAlignment) {
      for (int64_t piece : {target - distance, target + distance}) {
        if (length % piece == 0) return piece;
      }
    }
    return target;
  }

  Value reduceInPieces(Value matrix, int64_t piece) {
    Exprs sizes = sizesOf(matrix);
    Expr pieces = Ranges().ceilDiv(sizes[1], piece);
    Value background = identity({sizes[0], pieces * piece}, getElementTypeOrSelf(matrix));
    Value padded = builder_.createOrFold<OverlayOp>(matrix, identityIndex(2), background);
    Exprs split{sizes[0] * pieces, piece};
    Ranges ranges(split);
    Value partial = reduceRows(reindex(
        padded, split, {ranges.div(Expr::dim(0), pieces), ranges.mod(Expr::dim(0), pieces) * piece + Expr::dim(1)}));
    return reduce(reindex(partial, {sizes[0], pieces}, Expr::dim(0) * pieces + Expr::dim(1)), true);
  }

  ImplicitLocOpBuilder& builder_;
  ReduceKind kind_;
  int64_t smCount_;
  bool finishing_ = false;
};

/// The dimensions of a reduction's source in the order of memory, cut wherever kept and reduced ones alternate.
struct Segment {
  bool reduced;
  SmallVector<int64_t> dims;
  Expr extent = 1;
};

SmallVector<Segment> segmentsOf(ReduceOp op, ArrayRef<int64_t> order) {
  Exprs sizes = sizesOf(op.getSource());
  SmallVector<Segment> segments;
  for (int64_t dim : order) {
    if (sizes[dim] == 1) continue;
    bool reduced = llvm::is_contained(op.getDims(), dim);
    if (segments.empty() || segments.back().reduced != reduced) segments.push_back({.reduced = reduced});
    segments.back().dims.push_back(dim);
    segments.back().extent *= sizes[dim];
  }
  return segments;
}

/// A tensor as a matrix: some dimensions make its columns and the others its rows, each in the order of memory.
struct Flattening {
  Flattening(ExprRange sizes, ArrayRef<int64_t> order, ArrayRef<int64_t> columns) : strides(sizes.size()) {
    auto axisOf = [&](int64_t dim) { return llvm::is_contained(columns, dim) ? 1 : 0; };
    for (int64_t dim : llvm::reverse(order)) {
      strides[dim] = sizes[dim] == 1 ? 0 : extents[axisOf(dim)];
      extents[axisOf(dim)] *= sizes[dim];
    }
    Ranges ranges(extents);
    for (auto [dim, size, stride] : llvm::enumerate(sizes, strides)) {
      int axis = axisOf(static_cast<int64_t>(dim));
      Expr digit = size == 1 ? 0 : ranges.div(Expr::dim(axis), stride);
      index.push_back(size == 1 || stride * size == extents[axis] ? digit : ranges.mod(digit, size));
    }
  }

  Exprs extents{1, 1};
  /// Of each dimension, along its axis.
  Exprs strides;
  /// The tensor's index at row d0 and column d1.
  Exprs index;
};

/// Whether the result is soon spread over the elements that it came from, as in a softmax or a norm.
bool normalizes(ReduceOp op) {
  constexpr size_t kMaxVisited = 12;
  SmallVector<Value> derived{op};
  for (size_t i = 0; i < std::min(derived.size(), kMaxVisited); ++i) {
    for (Operation* user : derived[i].getUsers()) {
      if (!isa<ReindexOp>(user) && !isElementwise(user)) continue;
      if (sizesOf(user->getResult(0)) == sizesOf(op.getSource())) return true;
      derived.push_back(user->getResult(0));
    }
  }
  return false;
}

Value reshape(ImplicitLocOpBuilder& builder, ReduceOp op, ArrayRef<int64_t> order, int64_t smCount);

/// Where a short segment of reduced elements lies inside a long one, as in a channels-last group norm, the outer one
/// goes first. It can then read whole rows of memory.
Value reduceInTwo(ImplicitLocOpBuilder& builder, ReduceOp op, ArrayRef<int64_t> order, ArrayRef<int64_t> outer,
                  int64_t smCount) {
  Exprs sizes = sizesOf(op.getSource());
  SmallVector<int64_t> first(outer);
  llvm::sort(first);
  auto renumber = [&](ArrayRef<int64_t> dims) {
    SmallVector<int64_t> left;
    for (int64_t dim : dims) {
      if (!llvm::is_contained(first, dim)) left.push_back(dim - (llvm::lower_bound(first, dim) - first.begin()));
    }
    return left;
  };
  for (int64_t dim : llvm::reverse(first)) sizes.erase(sizes.begin() + dim);
  auto inner = ReduceOp::create(builder, tensorType(sizes, getElementTypeOrSelf(op.getType())), op.getKind(),
                                op.getSource(), first);
  Value partial = reshape(builder, inner, order, smCount);
  auto rest = ReduceOp::create(builder, op.getType(), op.getKind(), partial, renumber(op.getDims()));
  return reshape(builder, rest, renumber(order), smCount);
}

Value reshape(ImplicitLocOpBuilder& builder, ReduceOp op, ArrayRef<int64_t> order, int64_t smCount) {
  Exprs sizes = sizesOf(op.getSource());
  SmallVector<Segment> segments = segmentsOf(op, order);
  size_t count = segments.size();
  bool adjacentInRow = segments.empty() || segments.back().reduced;
  if (adjacentInRow && count == 4 && segments[3].extent.estimate() < kShortestRun &&
      segments[1].extent.estimate() >= kShortestRun) {
    return reduceInTwo(builder, op, order, segments[1].dims, smCount);
  }
  // A few kept elements, such as a point's coordinates, would leave a column reduction's lanes idle.
  adjacentInRow |= count == 3 && segments[1].extent.estimate() >= kShortestRun &&
                   Ranges().isLess(segments[2].extent, kLongestUnrolled + 1);
  Shaper shaper(builder, op.getKind(), smCount);
  Flattening matrix(sizes, order, op.getDims());
  Value reduced;
  if (smCount != 0 && !adjacentInRow && count <= 3 && matrix.extents[1].estimate() > kLongestUnrolled &&
      normalizesInOneKernel(matrix.extents[0], matrix.extents[1]) && normalizes(op)) {
    reduced = shaper.reduceRows(shaper.reindex(op.getSource(), matrix.extents, matrix.index));
  } else if (!adjacentInRow && count == 3 && segments[1].extent.isConstant()) {
    Flattening inMemory(sizes, order, segments[2].dims);
    reduced = shaper.reduceRuns([&] { return shaper.reindex(op.getSource(), inMemory.extents, inMemory.index); },
                                segments[0].extent, segments[1].extent.constantPart(), segments[2].extent);
  }
  if (!reduced) reduced = shaper.reduce(shaper.reindex(op.getSource(), matrix.extents, matrix.index), adjacentInRow);
  Exprs keptStrides;
  for (auto [dim, stride] : llvm::enumerate(matrix.strides)) {
    if (!llvm::is_contained(op.getDims(), dim)) keptStrides.push_back(stride);
  }
  return shaper.reindex(reduced, sizesOf(op.getType()), dot(identityIndex(keptStrides.size()), keptStrides));
}

Value withoutCasts(Value value) {
  while (isa_and_present<arith::ExtFOp, arith::TruncFOp, arith::TruncIOp>(value.getDefiningOp())) {
    value = value.getDefiningOp()->getOperand(0);
  }
  return value;
}

/// sum(where(position == k, x, 0)) -> x[k], as in the backward of a cross entropy. Null for any other reduction.
Value pickOneHot(ImplicitLocOpBuilder& builder, ReduceOp op) {
  auto select = withoutCasts(op.getSource()).getDefiningOp<arith::SelectOp>();
  if (!select || op.getKind() != ReduceKind::Sum || op.getDims().size() != 1) return {};
  auto dim = static_cast<int>(op.getDims()[0]);
  auto zeros = select.getFalseValue().getDefiningOp<SplatOp>();
  auto test = select.getCondition().getDefiningOp<arith::CmpIOp>();
  if (!zeros || !matchPattern(zeros.getValue(), m_PosZeroFloat()) || !test ||
      test.getPredicate() != arith::CmpIPredicate::eq)
    return {};
  auto positions = withoutCasts(test.getLhs()).getDefiningOp<IndexOp>();
  auto spread = test.getRhs().getDefiningOp<ReindexOp>();
  if (!positions || positions.getIndex()[0] != Expr::dim(dim) || !spread || !spread.getIndices().empty() ||
      llvm::any_of(spread.getIndex(), [&](const Expr& expr) { return expr.uses(dim); }) ||
      bytesPerElement(spread.getType()) < 4) {
    return {};
  }
  Exprs sizes = sizesOf(op.getSource());
  Exprs kept = sizesOf(op.getType());
  Exprs index = identityIndex(kept.size());
  index.insert(index.begin() + dim, 0);
  Type i64 = builder.getI64Type();
  decompose::Tensor k = decompose::Tensor(builder, spread, getElementTypeOrSelf(spread)).reindex(kept, index).to(i64);
  index[dim] = Expr::dim(static_cast<int>(kept.size()));
  // At a position that k is not, the element is the zero that the sum would be.
  decompose::Tensor source(builder, op.getSource(), getElementTypeOrSelf(op.getSource()));
  return (source.reindex(kept, index, minimum(maximum(k, 0), k.count(sizes[dim] - 1))) + 0).value();
}

struct ShapeReductions : impl::ShapeReductionsBase<ShapeReductions> {
  using ShapeReductionsBase::ShapeReductionsBase;

  void runOnOperation() override {
    if (getOperation().isExternal()) return;
    LayoutAnalysis layouts;
    SmallVector<std::pair<ReduceOp, SmallVector<int64_t>>> reductions;
    for (Operation& op : getOperation().front()) {
      if (auto reduce = dyn_cast<ReduceOp>(op)) reductions.emplace_back(reduce, layouts.order(reduce.getSource()));
      layouts.visit(&op);
    }
    for (auto& [op, order] : reductions) {
      ImplicitLocOpBuilder builder(op.getLoc(), op);
      Value picked = pickOneHot(builder, op);
      op.replaceAllUsesWith(picked ? picked : reshape(builder, op, order, smCount));
      op.erase();
    }
    eraseDeadOps(getOperation().front());
  }
};

}  // namespace
}  // namespace bide
