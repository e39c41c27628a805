// Each warp owns 16 rows of the scores, and sweeps along them in blocks of 16 by 16. If the projections are transposed,
// it owns 16 columns and sweeps down. It keeps its own factors in registers, and the block fetches the swept ones
// into shared memory. A thread has four neighbouring scores in each of two rows, which is one draw of random bits.
#include <numbers>

#include "codegen/emitters/element_emitter.h"
#include "codegen/emitters/gpu/special_emitters.h"
#include "codegen/emitters/gpu/warp_mma.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kLanes = 4;
constexpr int64_t kMaxWarps = 8;
constexpr int64_t kMaxSweptRows = 64;
/// What every architecture gives a block.
constexpr int64_t kMaxSharedBytes = 99 << 10;

int64_t blocksOf(int64_t size) { return llvm::divideCeilSigned(size, kMmaSide); }

/// A buffer of the kernel, as matrices with a row for each row or column of the scores.
struct Factor {
  Value buffer;
  ViewType layout;

  bool operator==(const Factor&) const = default;
};

struct Sweep {
  explicit Sweep(const KernelAnalysis& analysis) {
    ContractOp first = analysis.contractions[0];
    rows = first.getLhsLayout().size(1);
    columns = first.getRhsLayout().size(2);
    for (ProjectOp op : analysis.projections) downColumns = op.getTransposed();
    std::tie(owned, length) = downColumns ? std::pair(columns, rows) : std::pair(rows, columns);
    warps = std::min(kMaxWarps, blocksOf(owned));
    bands = llvm::divideCeilSigned(blocksOf(owned), warps);
    blocks = first.getLhsLayout().size(0) * bands;
    for (ContractOp op : analysis.contractions) {
      add(factorOf(op, /*own=*/false));
      heldWords += blocksOf(op.getLhsLayout().size(2)) * 4;
    }
    for (ProjectOp op : analysis.projections) {
      add({op.getRhs(), op.getRhsLayout()});
      heldWords += blocksOf(op.getRhsLayout().size(2)) * WarpMma::kSums;
    }
    sweptRows = std::min(kMaxSweptRows, blocksOf(length) * kMmaSide);
    while (2 * stageBytes() > kMaxSharedBytes) sweptRows -= kMmaSide;
  }

  Factor factorOf(ContractOp op, bool own) const {
    return own != downColumns ? Factor{op.getLhs(), op.getLhsLayout()}
                              : Factor{op.getRhs(), op.getRhsLayout().transposed()};
  }

  void add(const Factor& factor) {
    if (!llvm::is_contained(swept, factor)) swept.push_back(factor);
  }

  /// A swept factor's place in the first stage. That of any other factor is where the stage ends.
  SharedMatrix placeOf(const Factor& wanted) const {
    Expr start = 0;
    for (const Factor& factor : swept) {
      SharedMatrix matrix{start, sweptRows, blocksOf(factor.layout.size(2)) * kMmaTermBytes};
      if (factor == wanted) return matrix;
      start += matrix.bytes();
    }
    return {start, 0, 0};
  }
  int64_t stageBytes() const { return placeOf({}).start.constantPart(); }

  int64_t rows;
  int64_t columns;
  bool downColumns = false;
  /// The rows or columns that the warps share out, and the others.
  int64_t owned;
  int64_t length;
  int64_t warps;
  int64_t bands;
  int64_t blocks;
  int64_t sweptRows;
  /// The registers that a thread needs all through the sweep.
  int64_t heldWords = 0;
  SmallVector<Factor> swept;
};

class AttentionEmitter {
 public:
  AttentionEmitter(const KernelAnalysis& analysis, const Sweep& sweep, GpuFunction& function)
      : analysis_(analysis),
        sweep_(sweep),
        lanes_(function.lanes()),
        builder_(lanes_.builder()),
        dtype_(ContractOp(analysis.contractions[0]).getType()),
        mma_(function, sweep.warps * kWarpSize, dtype_),
        elements_(analysis, lanes_, /*gpu=*/true, function.words()) {
    const Ranges& ranges = lanes_.ranges();
    batch_ = lanes_.variable(lanes_.index(ranges.div(function.block, sweep.bands)), sweep.blocks / sweep.bands);
    Expr band = lanes_.variable(lanes_.index(ranges.mod(function.block, sweep.bands)), sweep.bands);
    firstOwned_ = (band * sweep.warps + mma_.warp) * kMmaSide;
    for (ArrayRef<RowReduceOp> stage : analysis.stages) llvm::append_range(reductions_, stage);
  }

  void emit() {
    fetch(0);
    for (ContractOp op : analysis_.contractions) own_.push_back(loadOwn(sweep_.factorOf(op, /*own=*/true)));
    if (!sweep_.downColumns) enterRows(firstOwned_);
    VectorBuilder::Carried totals;
    for (RowReduceOp op : reductions_) totals.append(2, elements_.identity(op.getKind(), op.getType()));
    for (ProjectOp op : analysis_.projections)
      llvm::append_range(totals, mma_.zeros(blocksOf(op.getRhsLayout().size(2)) * WarpMma::kSums));

    int64_t rounds = llvm::divideCeilSigned(sweep_.length, sweep_.sweptRows);
    totals = lanes_.loop(lanes_.index(0), lanes_.index(rounds), totals, [&](Value number, ValueRange before) {
      Expr round = lanes_.variable(number, rounds);
      mma_.awaitCopies(0);
      lanes_.when(lanes_.inRange(round + 1, rounds), [&] { fetch(round + 1); });
      VectorBuilder::Carried after(before);
      for (int64_t row = 0; row < sweep_.sweptRows; row += kMmaSide) addBlock(round, row, after);
      return after;
    });
    storeReductions(ValueRange(totals).take_front(2 * reductions_.size()));
    storeProjections(ValueRange(totals).drop_front(2 * reductions_.size()));
  }

 private:
  using Fragments = SmallVector<WarpMma::Fragment>;

  SharedMatrix stageOf(const Factor& factor, const Expr& round) const {
    return sweep_.placeOf(factor).movedBy(lanes_.ranges().mod(round, 2) * sweep_.stageBytes());
  }

  void fetch(const Expr& round) {
    for (const Factor& factor : sweep_.swept) {
      mma_.copyAsync(stageOf(factor, round), {elements_.addressOf(factor.buffer), factor.layout},
                     {batch_, round * sweep_.sweptRows, 0}, /*interleaved=*/!sweep_.downColumns);
    }
    mma_.commitCopies();
  }

  /// The row or column that this thread has in one half of the warp's own.
  std::pair<Expr, Value> ownedAt(int64_t half) {
    Expr place = mma_.quad + 8 * half;
    return clamp(lanes_, firstOwned_ + (sweep_.downColumns ? mma_.interleave(place) : place), sweep_.owned);
  }

  Fragments loadOwn(const Factor& factor) {
    ViewType view = factor.layout;
    Type i32 = builder_.getI32Type();
    Fragments blocks(blocksOf(view.size(2)));
    for (int64_t half = 0; half < 2; ++half) {
      Expr first = batch_ * (view.stride(0) / 2) + ownedAt(half).first * (view.stride(1) / 2) + view.offset() / 2;
      for (int64_t eighth = 0; eighth < 2 * std::ssize(blocks); ++eighth) {
        Access pair{
            .base = elements_.addressOf(factor.buffer), .type = i32, .address = first + 4 * eighth + mma_.inQuad};
        blocks[eighth / 2].at(half + (2 * (eighth % 2))) =
            8 * eighth < view.size(2) ? elements_.memory().load(pair) : lanes_.constant(i32, 0);
      }
    }
    return blocks;
  }

  void enterRows(const Expr& first) {
    for (auto [half, position] : llvm::enumerate(rows_)) {
      auto [row, exists] = clamp(lanes_, first + mma_.quad + 8 * static_cast<int64_t>(half), sweep_.rows);
      position = {.row = batch_ * sweep_.rows + row, .active = exists};
      elements_.prepareRow(position, 0);
    }
  }

  /// The thread's two runs of the block that starts at `row` of a stage.
  std::array<Position, 2> scoresAt(const Expr& round, int64_t row) {
    Expr firstSwept = round * sweep_.sweptRows + row;
    if (sweep_.downColumns) enterRows(firstSwept);
    Expr firstRun = lanes_.ranges().div(sweep_.downColumns ? firstOwned_ : firstSwept, kLanes);
    auto [run, exists] = clamp(lanes_, firstRun + mma_.inQuad, llvm::divideCeilSigned(sweep_.columns, kLanes));
    Expr column = run * kLanes + lanes_.lane();
    Position first{
        .row = rows_.data(), .column = column, .inside = lanes_.inRange(column, sweep_.columns), .active = exists};
    std::array positions{first, first};
    positions[1].row = &rows_[1];
    for (auto [op, own] : llvm::zip(analysis_.contractions, own_)) {
      VectorBuilder::Carried sums = mma_.zeros(WarpMma::kSums);
      for (auto [block, held] : llvm::enumerate(own)) {
        WarpMma::Fragment swept =
            mma_.load(stageOf(sweep_.factorOf(op, /*own=*/false), round), row, kMmaSide * static_cast<int64_t>(block),
                      /*transposed=*/false, sweep_.downColumns ? WarpMma::Side::Left : WarpMma::Side::Right);
        mma_.multiply(sweep_.downColumns ? swept : held, sweep_.downColumns ? held : swept, sums);
      }
      for (auto [half, position] : llvm::enumerate(positions)) {
        Value scores = lanes_.assemble([&](int64_t lane) { return sums[(4 * (lane / 2)) + (2 * half) + (lane % 2)]; });
        position.values[op->getResult(0)] = arith::TruncFOp::create(builder_, lanes_.vectorOf(dtype_), scores);
      }
    }
    return positions;
  }

  Value weight(Value x, Value maximum) {
    Value log2e = arith::ConstantOp::create(builder_, builder_.getF32FloatAttr(std::numbers::log2e_v<float>));
    return math::Exp2Op::create(builder_, lanes_.apply<arith::MulFOp>(lanes_.apply<arith::SubFOp>(x, maximum), log2e),
                                arith::FastMathFlags::afn);
  }

  /// The sum is rescaled whenever the thread's maximum grows.
  void addToSoftmax(Position& position, Value& maximum, Value& sum) {
    Value run = elements_.contribution(position, ReduceKind::Max, reductions_[0].getValue());
    Value before =
        std::exchange(maximum, combine(builder_, ReduceKind::Max, maximum, lanes_.reduce(ReduceKind::Max, run)));
    // Minus infinity less itself would be NaN.
    Value lowest = arith::ConstantOp::create(builder_, builder_.getF32FloatAttr(std::numeric_limits<float>::lowest()));
    Value base = combine(builder_, ReduceKind::Max, maximum, lowest);
    sum = math::FmaOp::create(builder_, sum, weight(before, base), lanes_.reduce(ReduceKind::Sum, weight(run, base)));
  }

  void addBlock(const Expr& round, int64_t row, MutableArrayRef<Value> totals) {
    std::array positions = scoresAt(round, row);
    if (analysis_.isSoftmaxAt(0)) {
      for (auto [half, position] : llvm::enumerate(positions)) addToSoftmax(position, totals[half], totals[2 + half]);
      return;
    }
    for (RowReduceOp op : reductions_) {
      for (auto [position, total] : llvm::zip(positions, totals)) {
        Value run = elements_.contribution(position, op.getKind(), op.getValue());
        total = combine(builder_, op.getKind(), total, lanes_.reduce(op.getKind(), run));
      }
      totals = totals.drop_front(2);
    }
    for (ProjectOp op : analysis_.projections) {
      WarpMma::Fragment weights;
      for (auto [half, position] : llvm::enumerate(positions)) {
        Value words = LLVM::BitcastOp::create(builder_, VectorType::get(2, builder_.getI32Type()),
                                              elements_.contribution(position, ReduceKind::Sum, op.getValue()));
        weights.at(half) = lanes_.extract(words, 0);
        weights.at(half + 2) = lanes_.extract(words, 1);
      }
      if (sweep_.downColumns) weights = mma_.transpose(weights);
      SharedMatrix matrix = stageOf({op.getRhs(), op.getRhsLayout()}, round);
      for (int64_t first = 0; first < op.getRhsLayout().size(2); first += kMmaSide) {
        mma_.multiply(weights, mma_.load(matrix, first, row, /*transposed=*/true, WarpMma::Side::Right),
                      totals.take_front(WarpMma::kSums));
        totals = totals.drop_front(WarpMma::kSums);
      }
    }
    elements_.store(positions);
  }

  void storeReductions(ValueRange totals) {
    if (totals.empty()) return;
    for (auto [half, row] : llvm::enumerate(rows_)) {
      for (auto [number, op] : llvm::enumerate(reductions_)) {
        Value own = totals[(2 * number) + half];
        if (number == 1 && analysis_.isSoftmaxAt(0))
          own = lanes_.apply<arith::MulFOp>(own, weight(totals[half], row.values[reductions_[0]]));
        row.values[op] = butterfly(lanes_, op.getKind(), own, 1, 4);
      }
      elements_.storeRow(row, lanes_.inRange(mma_.inQuad, 1));
    }
  }

  void storeProjections(ValueRange sums) {
    for (ProjectOp op : analysis_.projections) {
      int64_t width = op.getRhsLayout().size(2);
      Value base = elements_.addressOf(op.getBuffer());
      for (int64_t half = 0; half < 2; ++half) {
        auto [row, exists] = ownedAt(half);
        lanes_.when(exists, [&] {
          for (int64_t eighth = 0; eighth < width / 8; ++eighth) {
            Value element = lanes_.index((batch_ * sweep_.owned + row) * width + 8 * eighth + mma_.inQuad * 2);
            mma_.storePair(LLVM::GEPOp::create(builder_, base.getType(), dtype_, base, ValueRange(element)),
                           sums[(4 * eighth) + (2 * half)], sums[(4 * eighth) + (2 * half) + 1]);
          }
        });
      }
      sums = sums.drop_front(blocksOf(width) * WarpMma::kSums);
    }
  }

  const KernelAnalysis& analysis_;
  const Sweep& sweep_;
  VectorBuilder& lanes_;
  ImplicitLocOpBuilder& builder_;
  Type dtype_;
  WarpMma mma_;
  ElementEmitter elements_;
  Expr batch_;
  Expr firstOwned_;
  SmallVector<RowReduceOp> reductions_;
  /// For each contraction.
  SmallVector<Fragments> own_;
  std::array<RowPosition, 2> rows_;
};

}  // namespace

void emitAttention(const KernelAnalysis& analysis, const compiler::Target& target, ModuleOp module,
                   compiler::Kernel& kernel) {
  // Two full blocks leave a thread 128 registers.
  constexpr int64_t kMaxHeldForTwo = 64;
  Sweep sweep(analysis);
  GpuFunction function(analysis,
                       {.blocks = sweep.blocks,
                        .threads = sweep.warps * kWarpSize,
                        .lanes = kLanes,
                        .residentBlocks = sweep.heldWords <= kMaxHeldForTwo ? 2 : 1,
                        .sharedBytes = 2 * sweep.stageBytes()},
                       module, kernel);
  AttentionEmitter(analysis, sweep, function).emit();
  function.finish(target);
}

}  // namespace bide
