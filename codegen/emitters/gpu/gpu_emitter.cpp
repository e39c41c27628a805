// Four kernel shapes, which share the handling of a row:
//   loop     each thread takes a group of columns, in one row or a few;
//   tiles    the same for transposes: a warp covers a patch, so that both directions use whole sectors;
//   rows     the threads of a row pass over it once for each stage of its reductions;
//   columns  a block walks down a chunk of rows, which may have row reductions too, and keeps column sums in registers.
// Threads past the end repeat the last row or group with their effects masked, so loads need no branches.
#include <deque>

#include "codegen/emitters/element_emitter.h"
#include "codegen/emitters/emit.h"
#include "codegen/emitters/gpu/gpu_block.h"
#include "codegen/emitters/gpu/special_emitters.h"
#include "passes/kernel_body.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kAnyExtent = int64_t{1} << 40;

class GpuEmitter {
 public:
  GpuEmitter(const KernelAnalysis& analysis, const GpuSchedule& schedule, VectorBuilder& lanes, Value words,
             GpuBlock& block)
      : analysis_(analysis),
        schedule_(schedule),
        lanes_(lanes),
        builder_(lanes.builder()),
        elements_(analysis, lanes, /*gpu=*/true, words),
        block_(block) {}

  void emit() {
    if (!analysis_.columnReductions.empty()) return emitColumns();
    if (analysis_.stages.empty()) return schedule_.transposedRun != 0 ? emitTiles() : emitLoop();
    RowPosition row = rowAt(block_.block * schedule_.rowsPerBlock + block_.rowInBlock);
    SmallVector<Position> held = heldPositions(row, block_.threadInRow);
    loadForLaterStages(held);
    reduceRow(row, held);
    if (!analysis_.stores.empty()) {
      sweep(row, held, {}, [&](MutableArrayRef<Position> positions, ValueRange) {
        elements_.store(positions);
        return VectorBuilder::Carried();
      });
    }
    storeRow(row);
  }

 private:
  using Visitor = function_ref<VectorBuilder::Carried(MutableArrayRef<Position>, ValueRange)>;

  RowPosition rowAt(const Expr& index) {
    auto [row, active] = clamp(lanes_, index, analysis_.rows);
    // As one variable, the row's terms cancel where a shifted address is formed.
    if (schedule_.unalignedStart) row = lanes_.variable(lanes_.index(row), analysis_.rows);
    return {.row = row, .active = active};
  }

  Expr columnOf(const RowPosition& row, const Expr& group) {
    Expr column = group * lanes_.count() + lanes_.lane();
    if (!schedule_.unalignedStart) return column;
    Expr start = lanes_.ranges().substitute(*schedule_.unalignedStart, row.row);
    return column - start +
           lanes_.count() * lanes_.variable(lanes_.index(lanes_.ranges().div(start, lanes_.count())), kAnyExtent);
  }

  Position positionAt(RowPosition& row, const Expr& index) {
    auto [group, active] = clamp(lanes_, index, schedule_.groups);
    Expr column = columnOf(row, group);
    return {.row = &row, .column = column, .inside = lanes_.inRange(column, analysis_.columns), .active = active};
  }

  SmallVector<Position> heldPositions(RowPosition& row, const Expr& first) {
    return llvm::map_to_vector(llvm::seq(schedule_.heldGroups),
                               [&](int64_t i) { return positionAt(row, first + i * schedule_.threadsPerRow); });
  }

  void emitLoop() {
    Expr index = block_.block * schedule_.threads() + block_.thread;
    Expr count = Ranges().ceilDiv(analysis_.rows, schedule_.unroll) * schedule_.groups;
    lanes_.when(lanes_.inRange(index, count), [&] {
      Expr item = lanes_.variable(lanes_.index(index), count);
      Expr group = lanes_.variable(lanes_.index(lanes_.ranges().mod(item, schedule_.groups)), schedule_.groups);
      Expr band = lanes_.variable(lanes_.index(lanes_.ranges().div(item, schedule_.groups)),
                                  Ranges().ceilDiv(analysis_.rows, schedule_.unroll));
      std::deque<RowPosition> rows;
      SmallVector<Position> positions;
      for (int64_t i = 0; i < schedule_.unroll; ++i) {
        positions.push_back(positionAt(rows.emplace_back(rowAt(band * schedule_.unroll + i)), group));
      }
      storeAll(positions);
    });
  }

  /// Masks that differ from lane to lane are costly, and only the groups at the ends of a row need them.
  void storeAll(MutableArrayRef<Position> positions) {
    if (!VectorBuilder::isVector(positions[0].inside) || analysis_.columns.estimate() < kWarpSize * lanes_.count()) {
      return elements_.store(positions);
    }
    Value interior;
    for (const Position& position : positions) {
      for (int64_t lane : {int64_t{0}, lanes_.count() - 1})
        interior = lanes_.both(interior, lanes_.extract(position.inside, lane));
    }
    auto unmasked = [&] {
      std::deque<RowPosition> rows;
      auto whole = llvm::map_to_vector(positions, [&](const Position& position) {
        return Position{.row = &rows.emplace_back(*position.row), .column = position.column, .active = position.active};
      });
      elements_.store(whole);
    };
    lanes_.when(interior, unmasked, [&] { elements_.store(positions); });
  }

  void emitTiles() {
    const Ranges& ranges = lanes_.ranges();
    int64_t run = schedule_.transposedRun;
    Expr group = ranges.mod(block_.block, schedule_.columnTiles) * schedule_.threadsPerRow +
                 ranges.mod(ranges.div(block_.thread, run), schedule_.threadsPerRow);
    Expr which = ranges.div(block_.thread, run * schedule_.threadsPerRow);
    Expr inRun = ranges.mod(block_.thread, run);
    Expr inBlock = schedule_.unalignedStart ? inRun * (schedule_.rowsPerBlock / run) + which : which * run + inRun;
    RowPosition row = rowAt(ranges.div(block_.block, schedule_.columnTiles) * schedule_.rowsPerBlock + inBlock);
    Position position = positionAt(row, group);
    storeAll(position);
  }

  /// Visits this thread's share of a row. In a long one, only the groups at the two ends need masks.
  VectorBuilder::Carried sweep(RowPosition& row, MutableArrayRef<Position> held, ValueRange initial, Visitor visit) {
    if (!held.empty()) return visit(held, initial);
    const Ranges& ranges = lanes_.ranges();
    int64_t threads = schedule_.threadsPerRow;
    int64_t skipped = schedule_.unalignedStart ? 1 : 0;
    Expr whole = ranges.div(analysis_.columns, lanes_.count());
    Expr rounds = ranges.div(whole - skipped, threads * schedule_.unroll);
    if (!ranges.isNonNegative(rounds)) {
      rounds = lanes_.variable(lanes_.apply<arith::MaxSIOp>(lanes_.index(rounds), lanes_.index(0)), kAnyExtent);
    }
    auto inside = [&](const Expr& index) {
      Expr group = lanes_.variable(lanes_.index(index + skipped), whole);
      return Position{.row = &row, .column = columnOf(row, group)};
    };
    VectorBuilder::Carried carried =
        lanes_.loop(lanes_.index(0), lanes_.index(rounds), initial, [&](Value round, ValueRange sums) {
          Expr first = lanes_.variable(round, rounds) * (threads * schedule_.unroll) + block_.threadInRow;
          auto positions =
              llvm::map_to_vector(llvm::seq(schedule_.unroll), [&](int64_t i) { return inside(first + i * threads); });
          return visit(positions, sums);
        });
    // What is left, and after it the group at the start.
    Expr done = rounds * (threads * schedule_.unroll) + skipped;
    Expr left = schedule_.groups - done + skipped;
    if (left == 0) return carried;
    Value trips = lanes_.index(ranges.div(left + (threads - 1) - block_.threadInRow, threads));
    return lanes_.loop(lanes_.index(0), trips, carried, [&](Value trip, ValueRange sums) {
      Value group = lanes_.index(done + lanes_.variable(trip, schedule_.unroll + 2) * threads + block_.threadInRow);
      Value wraps = lanes_.compare(arith::CmpIPredicate::eq, group, lanes_.index(schedule_.groups));
      if (skipped != 0) group = lanes_.select(wraps, lanes_.index(0), group);
      Position position = positionAt(row, lanes_.variable(group, schedule_.groups));
      return visit(position, sums);
    });
  }

  /// Starts the loads that only a later reduction needs, so that they do not wait for the barrier of an earlier one.
  void loadForLaterStages(MutableArrayRef<Position> held) {
    llvm::SetVector<Value> needed;
    for (ArrayRef<RowReduceOp> stage : llvm::drop_begin(analysis_.stages)) {
      for (RowReduceOp op : stage) needed.insert(op.getValue());
    }
    for (size_t i = 0; i < needed.size(); ++i) {
      Operation* op = needed[i].getDefiningOp();
      if (op != nullptr && !isa<LoadOp, RowReduceOp>(op)) needed.insert_range(op->getOperands());
      if (!isa_and_present<LoadOp>(op) || analysis_.stageOf(needed[i]) != 0 || !analysis_.variesByColumn(needed[i]))
        continue;
      for (Position& position : held) elements_.at(position, needed[i]);
    }
  }

  void reduceRow(RowPosition& row, MutableArrayRef<Position> held) {
    for (size_t stage = 0; stage < analysis_.stages.size(); ++stage) {
      elements_.prepareRow(row, stage);
      if (held.empty() && analysis_.isSoftmaxAt(stage)) {
        reduceOnline(row, analysis_.stages[stage][0], analysis_.stages[stage + 1][0]);
        ++stage;
      } else {
        reduceStage(row, held, analysis_.stages[stage]);
      }
    }
    elements_.prepareRow(row, analysis_.stages.size());
  }

  void reduceStage(RowPosition& row, MutableArrayRef<Position> held, ArrayRef<RowReduceOp> reductions) {
    auto kinds = llvm::map_to_vector(reductions, [](RowReduceOp op) { return op.getKind(); });
    auto initial =
        llvm::map_to_vector(reductions, [&](RowReduceOp op) { return elements_.identity(op.getKind(), op.getType()); });
    VectorBuilder::Carried totals =
        sweep(row, held, initial, [&](MutableArrayRef<Position> positions, ValueRange carried) {
          VectorBuilder::Carried sums(carried);
          for (Position& position : positions) {
            for (auto [op, kind, sum] : llvm::zip(reductions, kinds, sums)) {
              sum = combine(builder_, kind, sum,
                            lanes_.reduce(kind, elements_.contribution(position, kind, op->getOperand(0))));
            }
          }
          return sums;
        });
    totals =
        block_.reduceRow(kinds, totals, /*again=*/!analysis_.columnReductions.empty() && analysis_.stages.size() == 1);
    for (auto [op, total] : llvm::zip(reductions, totals)) row.values[op->getResult(0)] = total;
  }

  /// A maximum and a sum of exp(x - maximum) in one pass: the sum is rescaled whenever the thread's maximum grows.
  void reduceOnline(RowPosition& row, RowReduceOp maximum, RowReduceOp sum) {
    Value lowest = elements_.identity(ReduceKind::Max, maximum.getType());
    Value zero = elements_.identity(ReduceKind::Sum, sum.getType());
    auto weight = [&](Value x, Value top) -> Value {
      return math::ExpOp::create(builder_, lanes_.apply<arith::SubFOp>(x, top));
    };
    VectorBuilder::Carried own =
        sweep(row, {}, {lowest, zero}, [&](MutableArrayRef<Position> positions, ValueRange carried) {
          auto values = llvm::map_to_vector(positions, [&](Position& position) {
            return elements_.contribution(position, ReduceKind::Max, maximum.getValue());
          });
          Value top = carried[0];
          for (Value x : values) top = combine(builder_, ReduceKind::Max, top, lanes_.reduce(ReduceKind::Max, x));
          Value base =
              lanes_.select(arith::CmpFOp::create(builder_, arith::CmpFPredicate::OEQ, top, lowest), zero, top);
          Value total = lanes_.apply<arith::MulFOp>(carried[1], weight(carried[0], base));
          for (Value x : values)
            total = lanes_.apply<arith::AddFOp>(total, lanes_.reduce(ReduceKind::Sum, weight(x, base)));
          return VectorBuilder::Carried{top, total};
        });
    Value top = row.values[maximum] = block_.reduceRow(ReduceKind::Max, own[0], /*again=*/false)[0];
    Value share = lanes_.apply<arith::MulFOp>(own[1], weight(own[0], top));
    row.values[sum] = block_.reduceRow(ReduceKind::Sum, share, /*again=*/false)[0];
  }

  void storeRow(RowPosition& row) {
    if (analysis_.rowStores.empty()) return;
    // Every thread of the row must have read what one of them is about to overwrite.
    if (analysis_.kernel->hasAttr(kOverwrittenAttr)) block_.barrier();
    elements_.storeRow(row, lanes_.inRange(block_.threadInRow, 1));
  }

  void emitColumns() {
    Expr chunk = lanes_.ranges().div(block_.block, schedule_.columnTiles);
    Expr first =
        lanes_.ranges().mod(block_.block, schedule_.columnTiles) * schedule_.threadsPerRow + block_.threadInRow;
    RowPosition anyRow;
    SmallVector<Position> columns = heldPositions(anyRow, first);
    VectorBuilder::Carried sums;
    for (size_t i = 0; i < columns.size(); ++i) {
      for (ColumnReduceOp op : analysis_.columnReductions)
        sums.push_back(lanes_.spread(elements_.identity(op.getKind(), op.getValue().getType())));
    }
    int64_t rounds = llvm::divideCeilSigned(analysis_.chunk, schedule_.rowsPerBlock * schedule_.unroll);
    size_t sumCount = sums.size();
    llvm::append_range(sums, loadAhead(chunk, 0, columns));
    sums = lanes_.loop(lanes_.index(0), lanes_.index(rounds), sums, [&](Value number, ValueRange carried) {
      Expr round = lanes_.variable(number, rounds);
      VectorBuilder::Carried next = loadAhead(chunk, round + 1, columns);
      VectorBuilder::Carried added =
          addRows(chunk, round, columns, carried.take_front(sumCount), carried.drop_front(sumCount));
      llvm::append_range(added, next);
      return added;
    });

    Value* sum = sums.begin();
    Value firstRow = lanes_.inRange(block_.rowInBlock, 1);
    for (const Position& position : columns) {
      for (ColumnReduceOp op : analysis_.columnReductions) {
        Value total = block_.reduceColumn(op.getKind(), *sum++);
        elements_.memory().store(
            elements_.partial(op, chunk, position.column, lanes_.both(firstRow, elements_.maskOf(position))), total);
      }
    }
  }

  /// The early loads of a round. Past the chunk they repeat its last row, which is still in the cache.
  VectorBuilder::Carried loadAhead(const Expr& chunk, const Expr& round, ArrayRef<Position> columns) {
    VectorBuilder::Carried values;
    if (schedule_.earlyLoads.empty()) return values;
    Expr inChunk = clamp(lanes_, round * schedule_.rowsPerBlock + block_.rowInBlock, analysis_.chunk).first;
    RowPosition row = rowAt(chunk * analysis_.chunk + inChunk);
    for (Position position : columns) {
      position.row = &row;
      for (Value load : schedule_.earlyLoads) values.push_back(elements_.at(position, load));
    }
    return values;
  }

  /// One round of a column reduction.
  VectorBuilder::Carried addRows(const Expr& chunk, const Expr& round, ArrayRef<Position> columns,
                                 VectorBuilder::Carried sums, ValueRange loaded) {
    std::deque<RowPosition> rows;
    SmallVector<Position> positions;
    for (int64_t i = 0; i < schedule_.unroll; ++i) {
      Expr inChunk = (round * schedule_.unroll + i) * schedule_.rowsPerBlock + block_.rowInBlock;
      RowPosition& row = rows.emplace_back(rowAt(chunk * analysis_.chunk + inChunk));
      row.active = lanes_.both(row.active, lanes_.inRange(inChunk, analysis_.chunk));
      llvm::append_range(positions, columns);
      MutableArrayRef<Position> held = MutableArrayRef(positions).take_back(columns.size());
      for (Position& position : held) {
        position.row = &row;
        for (auto [load, value] : llvm::zip(schedule_.earlyLoads, loaded)) position.values[load] = value;
        loaded = loaded.drop_front(schedule_.earlyLoads.size());
      }
      reduceRow(row, held);
      Value* sum = sums.begin();
      for (Position& position : held) {
        for (ColumnReduceOp op : analysis_.columnReductions) {
          *sum = combine(builder_, op.getKind(), *sum, elements_.contribution(position, op.getKind(), op.getValue()));
          ++sum;
        }
      }
    }
    elements_.store(positions);
    for (RowPosition& row : rows) storeRow(row);
    return sums;
  }

  const KernelAnalysis& analysis_;
  const GpuSchedule& schedule_;
  VectorBuilder& lanes_;
  ImplicitLocOpBuilder& builder_;
  ElementEmitter elements_;
  GpuBlock& block_;
};

}  // namespace

void emitForGpu(const KernelAnalysis& analysis, const compiler::Target& target, ModuleOp module,
                compiler::Kernel& kernel) {
  if (analysis.kernel.getTile())
    return (target.hasWgmma() ? emitWarpgroupMatmul : emitMatmul)(analysis, target, module, kernel);
  if (!analysis.contractions.empty()) return emitAttention(analysis, target, module, kernel);
  if (analysis.kernel->hasAttr(kBinsAttr)) return emitBins(analysis, target, module, kernel);
  GpuSchedule schedule(analysis, target);
  GpuFunction function(analysis,
                       {.blocks = schedule.blocks,
                        .threads = schedule.threads(),
                        .lanes = schedule.lanes,
                        .residentBlocks = schedule.residentBlocks},
                       module, kernel);
  GpuBlock block(schedule, function.lanes(), function.block, function.thread, module, kernel.name);
  GpuEmitter(analysis, schedule, function.lanes(), function.words(), block).emit();
  function.finish(target);
}

int64_t threadsIfJoinable(const KernelAnalysis& analysis, const compiler::Target& target) {
  if (!analysis.contractions.empty() || analysis.kernel->hasAttr(kBinsAttr) || !analysis.columnReductions.empty())
    return 0;
  GpuSchedule schedule(analysis, target);
  // These need much shared memory, or all of their registers.
  return schedule.rowsAdjacent || schedule.residentBlocks != 0 ? 0 : schedule.threads();
}

void emitSideBySide(ArrayRef<KernelAnalysis> members, const compiler::Target& target, ModuleOp module,
                    compiler::Kernel& kernel) {
  auto schedules =
      llvm::map_to_vector<0>(members, [&](const KernelAnalysis& member) { return GpuSchedule(member, target); });
  GpuFunction::Shape shape{.threads = schedules[0].threads(), .lanes = 1};
  for (const GpuSchedule& schedule : schedules) shape.blocks += schedule.blocks;
  GpuFunction function(members, shape, module, kernel);
  ImplicitLocOpBuilder& builder = function.lanes().builder();
  Value block = function.lanes().index(function.block);
  Value thread = function.lanes().index(function.thread);
  Value words = function.words();
  for (auto [number, member, schedule] : llvm::enumerate(members, schedules)) {
    VectorBuilder lanes(builder, schedule.lanes, builder.getIntegerType(member.narrowIndices ? 32 : 64));
    block = lanes.toIndex(block);
    defineSymbols(member, lanes, words);
    Value count = lanes.index(schedule.blocks);
    lanes.when(lanes.compare(arith::CmpIPredicate::ult, block, count), [&] {
      Expr own = lanes.variable(block, schedule.blocks);
      GpuBlock threads(schedule, lanes, own, lanes.variable(thread, shape.threads), module,
                       kernel.name + "_" + std::to_string(number));
      GpuEmitter(member, schedule, lanes, words, threads).emit();
    });
    // For the blocks of earlier members, this wraps round to a number that no later one has.
    block = lanes.apply<arith::SubIOp>(block, count);
    words = wordAddress(builder, words, member.wordCount());
  }
  function.finish(target);
}

}  // namespace bide
