// Each processor has one block, which takes tile after tile. Its warps have three roles, and meet only at mbarriers:
//   eight multiply with wgmma, from a ring of stages in shared memory;
//   up to seven run the epilogue of one tile while those eight are at the next;
//   one thread of the last fills the ring through TMA.
#include "codegen/emitters/gpu/epilogue.h"
#include "codegen/emitters/gpu/special_emitters.h"
#include "codegen/import/type_conversion.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kWarpgroupThreads = 128;
constexpr int64_t kWarpgroupRows = 64;
constexpr int64_t kThreads = 4 * kWarpgroupThreads;
constexpr int64_t kMultipliers = 2 * kWarpgroupThreads;
constexpr int64_t kFetcher = kThreads - kWarpSize;
/// ptxas allows an instruction only the registers that a thread starts with.
constexpr int64_t kMaxWgmmaColumns = 192;
/// Together they are all of a processor's.
constexpr int kMultiplierRegisters = 160;
constexpr int kOtherRegisters = 96;
constexpr int64_t kMaxSharedBytes = 227 << 10;
constexpr int64_t kMaxStages = 6;
constexpr int64_t kBarrierBytes = 8;
constexpr int64_t kAllBarrierBytes = (2 * kMaxStages + 5) * kBarrierBytes;
/// The row of a box, which is one period of the swizzle.
constexpr int64_t kBoxRowBytes = 128;
constexpr unsigned kClusterMemory = 7;

/// A factor's part of a stage. If it is `transposed`, its terms run down the rows of square boxes.
struct Factor {
  Factor(Value buffer, ViewType view, int64_t side) : transposed(view.stride(2) != 1), side(side) {
    if (transposed) view = view.transposed();
    int64_t size = bytesPerElement(view.getDtype());
    isShared = view.size(0) == 1 || view.stride(0) == 0;
    map = {.word = static_cast<int>(cast<BlockArgument>(buffer).getArgNumber()),
           .offsetBytes = view.offset() * size,
           .dtype = toView(view, 0).dtype,
           .sizes = {view.size(2), view.size(1), isShared ? 1 : view.size(0)},
           .strideBytes = {view.stride(1) * size, (isShared ? view.size(1) * view.stride(1) : view.stride(0)) * size},
           .box = {kBoxRowBytes / size, transposed ? kBoxRowBytes / size : side}};
  }

  int64_t bytes() const { return side * kBoxRowBytes; }

  bool transposed;
  /// One matrix serves the whole batch.
  bool isShared;
  int64_t side;
  compiler::TensorMap map{};
};

class WarpgroupEmitter {
 public:
  WarpgroupEmitter(const KernelAnalysis& analysis, const compiler::Target& target, ModuleOp module,
                   compiler::Kernel& kernel)
      : tiling_(analysis),
        lhs_(tiling_.op.getLhs(), tiling_.lhs, tiling_.rows),
        rhs_(tiling_.op.getRhs(), tiling_.rhs, tiling_.columns),
        stageBytes_(lhs_.bytes() + rhs_.bytes()),
        schedule_(analysis, tiling_, kFetcher - kMultipliers, /*parts=*/2),
        stages_(std::min(kMaxStages, (kMaxSharedBytes - kAllBarrierBytes - schedule_.sharedBytes) / stageBytes_)),
        steps_(llvm::divideCeilSigned(tiling_.lhs.size(2) * tiling_.size, kBoxRowBytes)),
        blocks_(std::min<int64_t>(tiling_.count(), target.smCount)),
        function_(analysis,
                  {.blocks = blocks_,
                   .threads = kThreads,
                   .lanes = kEpilogueLanes,
                   .residentBlocks = 1,
                   .sharedBytes = (stages_ * stageBytes_) + schedule_.sharedBytes + kAllBarrierBytes,
                   .tensorMaps = {lhs_.map, rhs_.map}},
                  module, kernel),
        lanes_(function_.lanes()),
        builder_(lanes_.builder()),
        mma_(function_, kThreads, tiling_.dtype),
        epilogue_(analysis, tiling_, schedule_, function_, mma_, stages_ * stageBytes_) {}

  void emit(const compiler::Target& target) {
    lanes_.when(lanes_.inRange(function_.thread, 1), [&] { initializeBarriers(); });
    NVVM::Barrier0Op::create(builder_);
    // The sums of a narrower tile fit in an equal share of the registers.
    bool isWide = tiling_.columns > 128;
    auto multipliers = [&] {
      if (isWide) NVVM::SetMaxRegisterOp::create(builder_, kMultiplierRegisters, NVVM::SetMaxRegisterAction::increase);
      forEachTile([&](const Expr& trip, const Tiling::Tile& tile) { multiply(trip, tile); });
    };
    auto others = [&] {
      if (isWide) NVVM::SetMaxRegisterOp::create(builder_, kOtherRegisters, NVVM::SetMaxRegisterAction::decrease);
      Expr thread = function_.thread - kMultipliers;
      lanes_.when(lanes_.inRange(mma_.warp - kMultipliers / kWarpSize, schedule_.threads / kWarpSize), [&] {
        Expr own = lanes_.variable(lanes_.index(thread), schedule_.threads);
        forEachTile([&](const Expr& trip, const Tiling::Tile& tile) { finish(trip, tile, own); });
      });
      lanes_.when(lanes_.inRange(function_.thread - kFetcher, 1),
                  [&] { forEachTile([&](const Expr& trip, const Tiling::Tile& tile) { fetch(trip, tile); }); });
    };
    lanes_.when(lanes_.inRange(mma_.warp, kMultipliers / kWarpSize), multipliers, others);
    function_.finish(target);
  }

 private:
  Value barrier(const Expr& number) {
    return function_.shared(number * kBarrierBytes + ((stages_ * stageBytes_) + schedule_.sharedBytes));
  }
  /// Each warpgroup that multiplies hands its half of a tile over by itself.
  Value staged(const Expr& half) { return barrier(half); }
  Value drained(const Expr& half) { return barrier(half + 2); }
  Value summed() { return barrier(4); }
  Value full(const Expr& stage) { return barrier(stage + 5); }
  Value empty(const Expr& stage) { return barrier(stage + 5 + stages_); }
  Value word(const Expr& value) { return lanes_.resize(lanes_.index(value), builder_.getI32Type()); }

  void initializeBarriers() {
    auto initialize = [&](Value address, int64_t arrivals) {
      NVVM::MBarrierInitOp::create(builder_, address, word(arrivals), Value());
    };
    for (int64_t half : {0, 1}) {
      initialize(staged(half), kWarpgroupThreads);
      initialize(drained(half), schedule_.threads);
    }
    initialize(summed(), schedule_.threads);
    for (int64_t stage = 0; stage < stages_; ++stage) {
      initialize(full(stage), 1);
      initialize(empty(stage), kMultipliers / kWarpSize);
    }
    NVVM::FenceMbarrierInitOp::create(builder_);
  }

  void arrive(Value address) { NVVM::MBarrierArriveOp::create(builder_, Type(), address, Value()); }

  /// Waits until the barrier has completed `phases` times. It must not be able to get further ahead than that.
  void await(Value address, const Expr& phases) {
    Value parity = word(lanes_.ranges().mod(phases + 1, 2));
    auto attempt = [&](OpBuilder& inner, Location location, ValueRange) {
      Value isDone = NVVM::MBarrierTryWaitOp::create(inner, location, inner.getI1Type(), address, parity, Value());
      Value isNotDone =
          arith::XOrIOp::create(inner, location, isDone, arith::ConstantIntOp::create(inner, location, 1, 1));
      scf::ConditionOp::create(inner, location, isNotDone, ValueRange());
    };
    scf::WhileOp::create(
        builder_, TypeRange(), ValueRange(), attempt,
        [](OpBuilder& inner, Location location, ValueRange) { scf::YieldOp::create(inner, location); });
  }

  void forEachTile(function_ref<void(const Expr& trip, const Tiling::Tile&)> visit) {
    Expr trips = lanes_.ranges().div(tiling_.count() + blocks_ - 1 - function_.block, blocks_);
    lanes_.loop(lanes_.index(0), lanes_.index(trips), {}, [&](Value number, ValueRange) {
      Expr trip = lanes_.variable(number, llvm::divideCeilSigned(tiling_.count(), blocks_));
      visit(trip, tiling_.at(lanes_, lanes_.variable(lanes_.index(trip * blocks_ + function_.block), tiling_.count())));
      return VectorBuilder::Carried();
    });
  }

  using StepVisitor =
      function_ref<VectorBuilder::Carried(const Expr& step, const Expr& stage, const Expr& lap, ValueRange)>;

  VectorBuilder::Carried forEachStep(const Expr& trip, ValueRange initial, StepVisitor visit) {
    return lanes_.loop(lanes_.index(0), lanes_.index(steps_), initial, [&](Value number, ValueRange carried) {
      Expr step = lanes_.variable(number, steps_);
      Expr total = trip * steps_ + step;
      return visit(step, lanes_.ranges().mod(total, stages_), lanes_.ranges().div(total, stages_), carried);
    });
  }

  void fetch(const Expr& trip, const Tiling::Tile& tile) {
    forEachStep(trip, {}, [&](const Expr& step, const Expr& stage, const Expr& lap, ValueRange) {
      await(empty(stage), lap);
      NVVM::MBarrierArriveExpectTxOp::create(builder_, Type(), full(stage), word(stageBytes_), NVVM::MemScopeKind::CTA,
                                             /*relaxed=*/false, Value());
      auto copy = [&](int number, const Factor& factor, const Expr& start, const Expr& first) {
        for (int64_t row = 0; row < factor.side; row += factor.map.box[1]) {
          std::array corner{word(step * factor.map.box[0]), word(first + row), word(factor.isShared ? 0 : tile.batch)};
          if (factor.transposed) std::swap(corner[0], corner[1]);
          Value to =
              LLVM::AddrSpaceCastOp::create(builder_, LLVM::LLVMPointerType::get(builder_.getContext(), kClusterMemory),
                                            function_.shared(start + row * kBoxRowBytes));
          NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
              builder_, to, function_.tensorMap(number), corner, full(stage), ValueRange(), Value(), Value(),
              NVVM::TMALoadMode::TILE, /*isCTAOnly=*/false, NVVM::CTAGroupKindAttr(), Value());
        }
      };
      copy(0, lhs_, stage * stageBytes_, tile.firstRow);
      copy(1, rhs_, stage * stageBytes_ + lhs_.bytes(), tile.firstColumn);
      return VectorBuilder::Carried();
    });
  }

  /// The matrix descriptor of PTX: the address and two strides in units of 16 bytes, and the kind of swizzle.
  Value describe(const Factor& factor, const Expr& start, int64_t part) {
    constexpr int64_t kSwizzleOf128 = int64_t{1} << 62;
    constexpr int64_t kEightRows = 8 * kBoxRowBytes / 16;
    int64_t nextBox = factor.transposed ? factor.map.box[1] * kBoxRowBytes / 16 : 1;
    int64_t partBytes = factor.transposed ? kMmaTermBytes / tiling_.size * kBoxRowBytes : kMmaTermBytes;
    Type i32 = builder_.getI32Type();
    Type i64 = builder_.getI64Type();
    Value address = lanes_.apply<arith::AndIOp>(LLVM::PtrToIntOp::create(builder_, i32, function_.shared(start)),
                                                lanes_.constant(i32, (1 << 18) - 1));
    Value low = lanes_.apply<arith::AddIOp>(lanes_.apply<arith::ShRUIOp>(address, lanes_.constant(i32, 4)),
                                            lanes_.constant(i32, (nextBox << 16) + (part * partBytes / 16)));
    return lanes_.apply<arith::OrIOp>(lanes_.resize(low, i64),
                                      lanes_.constant(i64, kSwizzleOf128 + (kEightRows << 32)));
  }

  /// Starts the products of a stage for as many columns as there are sums.
  Value startProducts(const Expr& lhsStart, const Expr& rhsStart, Value sums) {
    NVVM::WGMMATypes type = tiling_.dtype.isF16() ? NVVM::WGMMATypes::f16 : NVVM::WGMMATypes::bf16;
    if (tiling_.dtype.isF32()) type = NVVM::WGMMATypes::tf32;
    auto columns = static_cast<int>(2 * cast<LLVM::LLVMStructType>(sums.getType()).getBody().size());
    auto shape = NVVM::MMAShapeAttr::get(builder_.getContext(), kWarpgroupRows, columns,
                                         static_cast<int>(kMmaTermBytes / tiling_.size));
    for (int64_t part = 0; part < kBoxRowBytes / kMmaTermBytes; ++part) {
      Value lhs = describe(lhs_, lhsStart, part);
      sums = NVVM::WgmmaMmaAsyncOp::create(
          builder_, sums.getType(), sums, lhs, describe(rhs_, rhsStart, part), shape, type, type, NVVM::WGMMATypes::f32,
          NVVM::WGMMAScaleOut::one, NVVM::WGMMAScaleIn::one, NVVM::WGMMAScaleIn::one,
          lhs_.transposed ? NVVM::MMALayout::col : NVVM::MMALayout::row,
          rhs_.transposed ? NVVM::MMALayout::row : NVVM::MMALayout::col, NVVM::MMAIntOverflowAttr());
    }
    return sums;
  }

  VectorBuilder::Carried multiplyStage(const Expr& lhsStart, const Expr& rhsStart, ValueRange sums) {
    int64_t columns = tiling_.columns / llvm::divideCeilSigned(tiling_.columns, kMaxWgmmaColumns);
    Type panel =
        LLVM::LLVMStructType::getLiteral(builder_.getContext(), SmallVector<Type>(columns / 2, sums[0].getType()));
    NVVM::WgmmaFenceAlignedOp::create(builder_);
    VectorBuilder::Carried added;
    for (int64_t first = 0; first < tiling_.columns; first += columns) {
      Value total = LLVM::PoisonOp::create(builder_, panel);
      for (int64_t i = 0; i < columns / 2; ++i)
        total = LLVM::InsertValueOp::create(builder_, total, sums[(first / 2) + i], i);
      total = startProducts(lhsStart, rhsStart + first * kBoxRowBytes, total);
      for (int64_t i = 0; i < columns / 2; ++i) added.push_back(LLVM::ExtractValueOp::create(builder_, total, i));
    }
    NVVM::WgmmaGroupSyncAlignedOp::create(builder_);
    // The other warpgroup keeps the tensor cores busy meanwhile. The sums are used only after the loop, and so after
    // this.
    NVVM::WgmmaWaitGroupSyncOp::create(builder_, uint64_t{0});
    return added;
  }

  void multiply(const Expr& trip, const Tiling::Tile& tile) {
    VectorBuilder::Carried bias = epilogue_.loadBias(tile.firstColumn, tiling_.columns);
    Expr half = lanes_.ranges().div(mma_.warp, kWarpgroupThreads / kWarpSize);
    Expr firstRow = half * kWarpgroupRows;
    VectorBuilder::Carried sums = forEachStep(
        trip, mma_.zeros(tiling_.rows * tiling_.columns / kMultipliers),
        [&](const Expr&, const Expr& stage, const Expr& lap, ValueRange before) {
          await(full(stage), lap + 1);
          Expr start = stage * stageBytes_;
          VectorBuilder::Carried after = multiplyStage(start + firstRow * kBoxRowBytes, start + lhs_.bytes(), before);
          lanes_.when(lanes_.inRange(lanes_.ranges().mod(function_.thread, kWarpSize), 1),
                      [&] { arrive(empty(stage)); });
          return after;
        });
    await(drained(half), trip);
    epilogue_.stage(mma_.warp * kMmaSide, 0, sums, bias);
    arrive(staged(half));
  }

  void finish(const Expr& trip, const Tiling::Tile& tile, const Expr& thread) {
    auto awaitOthers = [&] {
      arrive(summed());
      await(summed(), trip + 1);
    };
    auto enterHalf = [&](const Expr& half) {
      lanes_.when(lanes_.inRange(half - 1, 1), [&] { arrive(drained(0)); });
      await(staged(half), trip + 1);
    };
    epilogue_.run(tile, thread, enterHalf, awaitOthers);
    // Only now, so that no thread can overwrite the column sums of this tile with those of the next.
    arrive(drained(1));
  }

  Tiling tiling_;
  Factor lhs_;
  Factor rhs_;
  int64_t stageBytes_;
  EpilogueSchedule schedule_;
  int64_t stages_;
  int64_t steps_;
  int64_t blocks_;
  GpuFunction function_;
  VectorBuilder& lanes_;
  ImplicitLocOpBuilder& builder_;
  WarpMma mma_;
  Epilogue epilogue_;
};

}  // namespace

void emitWarpgroupMatmul(const KernelAnalysis& analysis, const compiler::Target& target, ModuleOp module,
                         compiler::Kernel& kernel) {
  module->setAttr(kSm90OnlyAttr, UnitAttr::get(module.getContext()));
  WarpgroupEmitter(analysis, target, module, kernel).emit(target);
}

}  // namespace bide
