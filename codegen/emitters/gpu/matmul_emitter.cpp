// A block has one tile. Its eight warps multiply from a ring of stages that they fill themselves, and then run the
// epilogue, while the processor's other block multiplies.
#include "codegen/emitters/gpu/epilogue.h"
#include "codegen/emitters/gpu/special_emitters.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kWarpsDown = 4;
constexpr int64_t kWarpsAcross = 2;
constexpr int64_t kThreads = kWarpsDown * kWarpsAcross * kWarpSize;
constexpr int kStages = 4;
constexpr int64_t kStageTermBytes = 2 * kMmaTermBytes;

/// A factor's part of a stage, laid out as it is in global memory.
struct Factor {
  Factor(ViewType view, int64_t side, int64_t start) : transposed(view.stride(2) != 1), layout(view) {
    int64_t size = bytesPerElement(view.getDtype());
    if (transposed) layout = view.transposed();
    stage = transposed ? SharedMatrix{start, kStageTermBytes / size, side * size}
                       : SharedMatrix{start, side, kStageTermBytes};
  }

  bool transposed;
  ViewType layout;
  SharedMatrix stage{};
};

class MatmulEmitter {
 public:
  MatmulEmitter(const KernelAnalysis& analysis, ModuleOp module, compiler::Kernel& kernel)
      : tiling_(analysis),
        schedule_(analysis, tiling_, kThreads, /*parts=*/1),
        lhs_(tiling_.lhs, tiling_.rows, 0),
        rhs_(tiling_.rhs, tiling_.columns, lhs_.stage.bytes()),
        stageBytes_(lhs_.stage.bytes() + rhs_.stage.bytes()),
        stageTerms_(kStageTermBytes / tiling_.size),
        steps_(llvm::divideCeilSigned(tiling_.lhs.size(2), stageTerms_)),
        function_(analysis,
                  {.blocks = tiling_.count(),
                   .threads = kThreads,
                   .lanes = kEpilogueLanes,
                   .residentBlocks = 2,
                   .sharedBytes = std::max(kStages * stageBytes_, schedule_.sharedBytes)},
                  module, kernel),
        lanes_(function_.lanes()),
        mma_(function_, kThreads, tiling_.dtype),
        epilogue_(analysis, tiling_, schedule_, function_, mma_, 0),
        tile_(tiling_.at(lanes_, function_.block)) {}

  void emit(const compiler::Target& target) {
    int64_t rows = tiling_.rows / kWarpsDown;
    int64_t columns = tiling_.columns / kWarpsAcross;
    Expr row = lanes_.ranges().div(mma_.warp, kWarpsAcross) * rows;
    Expr column = lanes_.ranges().mod(mma_.warp, kWarpsAcross) * columns;
    for (int64_t step = 0; step < kStages - 1; ++step) fetch(step);
    VectorBuilder::Carried bias = epilogue_.loadBias(tile_.firstColumn + column, columns);
    auto multiply = [&](Value number, ValueRange before) {
      Expr step = lanes_.variable(number, steps_);
      mma_.awaitCopies(kStages - 2);
      fetch(step + (kStages - 1));
      VectorBuilder::Carried sums(before);
      for (int64_t term = 0; term < stageTerms_; term += kMmaTermBytes / tiling_.size) {
        SmallVector<WarpMma::Fragment> across = load(rhs_, step, column, columns, term);
        MutableArrayRef<Value> rest(sums);
        for (const WarpMma::Fragment& a : load(lhs_, step, row, rows, term)) {
          for (const WarpMma::Fragment& b : across) {
            mma_.multiply(a, b, rest.take_front(WarpMma::kSums));
            rest = rest.drop_front(WarpMma::kSums);
          }
        }
      }
      return sums;
    };
    VectorBuilder::Carried sums =
        lanes_.loop(lanes_.index(0), lanes_.index(steps_), mma_.zeros(rows * columns / kWarpSize), multiply);

    // The tile takes the place of the stages.
    auto barrier = [&] { mma_.awaitCopies(0); };
    barrier();
    int64_t sumsOfBand = kMmaSide * columns / kWarpSize;
    for (int64_t band = 0; band < rows / kMmaSide; ++band)
      epilogue_.stage(row + band * kMmaSide, column, ValueRange(sums).slice(band * sumsOfBand, sumsOfBand), bias);
    epilogue_.run(tile_, function_.thread, [&](const Expr&) { barrier(); }, barrier);
    function_.finish(target);
  }

 private:
  SharedMatrix stageOf(const Factor& factor, const Expr& step) const {
    return factor.stage.movedBy(lanes_.ranges().mod(step, kStages) * stageBytes_);
  }

  void fetch(const Expr& step) {
    auto copy = [&](const Factor& factor, Value buffer, const Expr& first) {
      Exprs corner{tile_.batch, first, step * stageTerms_};
      if (factor.transposed) std::swap(corner[1], corner[2]);
      mma_.copyAsync(stageOf(factor, step), {epilogue_.elements().addressOf(buffer), factor.layout}, corner);
    };
    lanes_.when(lanes_.inRange(step, steps_), [&] {
      copy(lhs_, tiling_.op.getLhs(), tile_.firstRow);
      copy(rhs_, tiling_.op.getRhs(), tile_.firstColumn);
    });
    mma_.commitCopies();
  }

  SmallVector<WarpMma::Fragment> load(const Factor& factor, const Expr& step, const Expr& first, int64_t count,
                                      int64_t term) {
    return llvm::map_to_vector(llvm::seq(count / kMmaSide), [&](int64_t block) {
      return mma_.load(stageOf(factor, step), first + block * kMmaSide, term, factor.transposed,
                       &factor == &lhs_ ? WarpMma::Side::Left : WarpMma::Side::Right);
    });
  }

  Tiling tiling_;
  EpilogueSchedule schedule_;
  Factor lhs_;
  Factor rhs_;
  int64_t stageBytes_;
  int64_t stageTerms_;
  int64_t steps_;
  GpuFunction function_;
  VectorBuilder& lanes_;
  WarpMma mma_;
  Epilogue epilogue_;
  Tiling::Tile tile_;
};

}  // namespace

void emitMatmul(const KernelAnalysis& analysis, const compiler::Target& target, ModuleOp module,
                compiler::Kernel& kernel) {
  MatmulEmitter(analysis, module, kernel).emit(target);
}

}  // namespace bide
