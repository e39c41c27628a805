#include "codegen/emitters/gpu/epilogue.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kMaxBandsOfPatch = 16;
constexpr int64_t kLanes = kEpilogueLanes;
constexpr int64_t kMaxEarlyBytes = 80;
constexpr size_t kLightBody = 24;

/// The padding puts the sums of a warp's eight rows on different banks.
int64_t pitchOf(const Tiling& tiling) { return tiling.columns + kLanes; }
int64_t stagedBytes(const Tiling& tiling) { return tiling.rows * pitchOf(tiling) * tiling.size; }

}  // namespace

Tiling::Tiling(const KernelAnalysis& analysis)
    : op(analysis.contractions[0]),
      lhs(op.getLhsLayout()),
      rhs(op.getRhsLayout().transposed()),
      dtype(op.getType()),
      size(bytesPerElement(dtype)),
      rows(analysis.kernel.getTileAttr()[0]),
      columns(analysis.kernel.getTileAttr()[1]),
      bands(llvm::divideCeilSigned(lhs.size(1), rows)),
      columnTiles(llvm::divideCeilSigned(rhs.size(1), columns)) {}

Tiling::Tile Tiling::at(VectorBuilder& lanes, const Expr& number) const {
  int64_t patch = std::min(bands, kMaxBandsOfPatch);
  while (bands % patch != 0) --patch;
  const Ranges& ranges = lanes.ranges();
  auto variable = [&](const Expr& value, int64_t extent) { return lanes.variable(lanes.index(value), extent); };
  Expr inBatch = ranges.mod(number, bands * columnTiles);
  Expr band = variable(ranges.div(inBatch, patch * columnTiles) * patch + ranges.mod(inBatch, patch), bands);
  return {.batch = variable(ranges.div(number, bands * columnTiles), lhs.size(0)),
          .band = band,
          .firstRow = band * rows,
          .firstColumn = variable(ranges.mod(ranges.div(inBatch, patch), columnTiles), columnTiles) * columns};
}

EpilogueSchedule::EpilogueSchedule(const KernelAnalysis& analysis, const Tiling& tiling, int64_t mostThreads,
                                   int64_t parts)
    : parts(parts),
      rowsOfPart(tiling.rows / parts),
      threadsPerRow(tiling.columns / kLanes),
      sharedBytes(stagedBytes(tiling)) {
  // A row's threads combine their results by shuffles.
  if (!analysis.stages.empty()) threadsPerRow = static_cast<int64_t>(llvm::PowerOf2Ceil(threadsPerRow));
  int64_t steps = llvm::divideCeilSigned(rowsOfPart, mostThreads / threadsPerRow);
  rowsAtOnce = llvm::divideCeilSigned(rowsOfPart, steps);
  threads = llvm::divideCeilSigned(rowsAtOnce * threadsPerRow, kWarpSize) * kWarpSize;
  int64_t earlyBytes = 0;
  for (Operation* access : analysis.accesses) {
    auto load = dyn_cast<LoadOp>(access);
    if (!load || load.getMask() || !load.getIndices().empty() || !analysis.variesByRow(load)) continue;
    if (earlyBytes + (kLanes * bytesPerElement(load.getType())) > kMaxEarlyBytes) continue;
    earlyBytes += kLanes * bytesPerElement(load.getType());
    earlyLoads.push_back(load);
  }
  unroll = analysis.kernel.getBody()->getOperations().size() <= kLightBody ? 5 : 2;
  while (steps % unroll != 0 || unroll * earlyBytes > kMaxEarlyBytes) --unroll;
  rounds = steps / unroll;
  for (ColumnReduceOp op : analysis.columnReductions)
    sharedBytes += threads * kLanes * bytesPerElement(op.getValue().getType());
}

Epilogue::Epilogue(const KernelAnalysis& analysis, const Tiling& tiling, const EpilogueSchedule& schedule,
                   GpuFunction& function, WarpMma& mma, int64_t start)
    : analysis_(analysis),
      tiling_(tiling),
      schedule_(schedule),
      function_(function),
      mma_(mma),
      lanes_(function.lanes()),
      builder_(lanes_.builder()),
      elements_(analysis, lanes_, /*gpu=*/true, function.words()),
      start_(start) {}

VectorBuilder::Carried Epilogue::loadBias(const Expr& firstColumn, int64_t count) {
  VectorBuilder::Carried pairs;
  ContractOp op = tiling_.op;
  if (!op.getBias()) return pairs;
  Expr first = lanes_.ranges().div(firstColumn, 2) + mma_.quad * 4 + mma_.inQuad;
  for (int64_t pair = 0; pair < count / 2; pair += kWarpSize) {
    Expr address = clamp(lanes_, first + pair, tiling_.rhs.size(1) / 2).first;
    pairs.push_back(elements_.memory().load({.base = elements_.addressOf(op.getBias()),
                                             .type = builder_.getI32Type(),
                                             .address = address + static_cast<int64_t>(op.getBiasOffset() / 2)}));
  }
  return pairs;
}

void Epilogue::stage(const Expr& row, const Expr& column, ValueRange sums, ValueRange bias) {
  for (int64_t run = 0; run < std::ssize(sums) / 4; ++run) {
    SmallVector<Value, 4> own(sums.slice(4 * run, 4));
    if (!bias.empty()) {
      // The run's four pairs are with the four threads of one quad.
      Value word = wordOfThread(lanes_, bias[run / 8], mma_.inQuad + run % 8 * 4);
      Value pair = LLVM::BitcastOp::create(builder_, VectorType::get(2, tiling_.dtype), word);
      for (auto [number, sum] : llvm::enumerate(own)) {
        Value term = lanes_.extract(pair, static_cast<int64_t>(number % 2));
        sum = lanes_.apply<arith::AddFOp>(sum, arith::ExtFOp::create(builder_, sum.getType(), term));
      }
    }
    for (int64_t half = 0; half < 2; ++half) {
      Expr element = (row + mma_.quad + 8 * half) * pitchOf(tiling_) + column + kLanes * run + mma_.inQuad * 2;
      mma_.storePair(function_.shared(element * tiling_.size + start_), own[2 * half], own[(2 * half) + 1]);
    }
  }
}

/// The thread's row at a step of its walk, and that row's place in the tile.
std::pair<RowPosition, Expr> Epilogue::rowAt(const Walk& walk, const Expr& round, int64_t step) {
  Expr stepsDone = lanes_.ranges().mod(round, schedule_.rounds) * schedule_.unroll + step;
  auto [inPart, isInPart] = clamp(lanes_, walk.firstRow + stepsDone * schedule_.rowsAtOnce, schedule_.rowsOfPart);
  Expr inTile = lanes_.ranges().div(round, schedule_.rounds) * schedule_.rowsOfPart + inPart;
  auto [row, exists] = clamp(lanes_, walk.tile.firstRow + inTile, tiling_.lhs.size(1));
  Value active = lanes_.both(lanes_.inRange(walk.firstRow, schedule_.rowsAtOnce), lanes_.both(isInPart, exists));
  return {{.row = walk.tile.batch * tiling_.lhs.size(1) + row, .active = active}, inTile};
}

VectorBuilder::Carried Epilogue::loadAhead(const Walk& walk, const Expr& round) {
  VectorBuilder::Carried values;
  for (int64_t i = 0; i < schedule_.unroll && !schedule_.earlyLoads.empty(); ++i) {
    RowPosition row = rowAt(walk, round, i).first;
    Position position = walk.columns;
    position.row = &row;
    for (Value load : schedule_.earlyLoads) values.push_back(elements_.at(position, load));
  }
  return values;
}

/// One round's work hides the wait for the L2 cache, but not that for a busy memory.
void Epilogue::prefetch(const Walk& walk, int64_t rounds) {
  if (schedule_.earlyLoads.empty()) return;
  lanes_.loop(lanes_.index(1), lanes_.index(rounds), {}, [&](Value round, ValueRange) {
    for (int64_t step = 0; step < schedule_.unroll; ++step) {
      RowPosition row = rowAt(walk, lanes_.variable(round, rounds), step).first;
      Position position{.row = &row, .column = walk.columns.column};
      for (Value load : schedule_.earlyLoads) elements_.prefetch(position, load.getDefiningOp<LoadOp>());
    }
    return VectorBuilder::Carried();
  });
}

void Epilogue::reduceRow(Position& position) {
  for (auto [stage, reductions] : llvm::enumerate(analysis_.stages)) {
    elements_.prepareRow(*position.row, stage);
    for (RowReduceOp op : reductions) {
      Value own = lanes_.reduce(op.getKind(), elements_.contribution(position, op.getKind(), op.getValue()));
      position.row->values[op] = butterfly(lanes_, op.getKind(), own, 1, schedule_.threadsPerRow);
    }
  }
  elements_.prepareRow(*position.row, analysis_.stages.size());
}

VectorBuilder::Carried Epilogue::runRound(const Walk& walk, const Expr& round, VectorBuilder::Carried sums,
                                          ValueRange loaded) {
  Expr column = clamp(lanes_, walk.group, tiling_.columns / kLanes).first * kLanes + lanes_.lane();
  for (int64_t step = 0; step < schedule_.unroll; ++step) {
    auto [row, inTile] = rowAt(walk, round, step);
    Position position = walk.columns;
    position.row = &row;
    position.values[tiling_.op->getResult(0)] = elements_.memory().load(
        {.base = function_.shared(start_), .type = tiling_.dtype, .address = inTile * pitchOf(tiling_) + column});
    for (auto [load, value] : llvm::zip(schedule_.earlyLoads, loaded)) position.values[load] = value;
    loaded = loaded.drop_front(schedule_.earlyLoads.size());
    reduceRow(position);
    for (auto [reduce, sum] : llvm::zip(analysis_.columnReductions, sums)) {
      ColumnReduceOp op = reduce;
      sum = combine(builder_, op.getKind(), sum, elements_.contribution(position, op.getKind(), op.getValue()));
    }
    elements_.store(position);
    if (!analysis_.rowStores.empty()) elements_.storeRow(row, lanes_.inRange(walk.group, 1));
  }
  return sums;
}

void Epilogue::storeColumnSums(const Walk& walk, ValueRange sums, function_ref<void()> barrier) {
  if (sums.empty()) return;
  auto forEachSum = [&](function_ref<void(ColumnReduceOp, Value, function_ref<Access(const Expr&)>)> visit) {
    int64_t start = start_ + stagedBytes(tiling_);
    for (auto [op, sum] : llvm::zip(analysis_.columnReductions, sums)) {
      Type type = getElementTypeOrSelf(sum);
      visit(op, sum, [&](const Expr& row) {
        return Access{.base = function_.shared(start),
                      .type = type,
                      .address = (row * schedule_.threadsPerRow + walk.group) * kLanes + lanes_.lane()};
      });
      start += schedule_.rowsAtOnce * schedule_.threadsPerRow * kLanes * bytesPerElement(type);
    }
  };
  MemoryAccess& memory = elements_.memory();
  lanes_.when(lanes_.inRange(walk.firstRow, schedule_.rowsAtOnce), [&] {
    forEachSum([&](ColumnReduceOp, Value sum, auto slot) { memory.store(slot(walk.firstRow), sum); });
  });
  barrier();
  lanes_.when(lanes_.inRange(walk.firstRow, 1), [&] {
    forEachSum([&](ColumnReduceOp op, Value sum, auto slot) {
      for (int64_t row = 1; row < schedule_.rowsAtOnce; ++row)
        sum = combine(builder_, op.getKind(), sum, memory.load(slot(row)));
      Expr chunk = walk.tile.batch * tiling_.bands + walk.tile.band;
      memory.store(elements_.partial(op, chunk, walk.columns.column, walk.columns.active), sum);
    });
  });
}

void Epilogue::run(const Tiling::Tile& tile, const Expr& thread, function_ref<void(const Expr&)> enterPart,
                   function_ref<void()> barrier) {
  const Ranges& ranges = lanes_.ranges();
  Expr inTile = ranges.mod(thread, schedule_.threadsPerRow);
  auto [group, exists] = clamp(lanes_, ranges.div(tile.firstColumn, kLanes) + inTile, tiling_.rhs.size(1) / kLanes);
  RowPosition anyRow;
  Walk walk{.tile = tile,
            .firstRow = ranges.div(thread, schedule_.threadsPerRow),
            .group = inTile,
            .columns = {.row = &anyRow, .column = group * kLanes + lanes_.lane(), .active = exists}};
  for (Operation* access : analysis_.accesses) {
    if (auto load = dyn_cast<LoadOp>(access); load && !analysis_.variesByRow(load)) elements_.at(walk.columns, load);
  }
  VectorBuilder::Carried carried;
  for (ColumnReduceOp op : analysis_.columnReductions)
    carried.push_back(lanes_.spread(elements_.identity(op.getKind(), op.getValue().getType())));
  size_t sumCount = carried.size();
  llvm::append_range(carried, loadAhead(walk, 0));
  int64_t rounds = schedule_.parts * schedule_.rounds;
  prefetch(walk, rounds);
  carried = lanes_.loop(lanes_.index(0), lanes_.index(rounds), carried, [&](Value number, ValueRange before) {
    Expr round = lanes_.variable(number, rounds);
    lanes_.when(lanes_.inRange(ranges.mod(round, schedule_.rounds), 1),
                [&] { enterPart(ranges.div(round, schedule_.rounds)); });
    // After the last round, these repeat loads that are still in the cache.
    VectorBuilder::Carried next = loadAhead(walk, clamp(lanes_, round + 1, rounds).first);
    VectorBuilder::Carried after = runRound(walk, round, before.take_front(sumCount), before.drop_front(sumCount));
    llvm::append_range(after, next);
    return after;
  });
  storeColumnSums(walk, ValueRange(carried).take_front(sumCount), barrier);
}

}  // namespace bide
