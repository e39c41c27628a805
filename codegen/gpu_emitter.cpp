// Three kernel shapes, which share the handling of a row:
//   loop     each thread takes a group of columns, in one row or a few;
//   rows     the threads of a row pass over it once for each stage of its reductions;
//   columns  a block walks down a chunk of rows, which may have row reductions too, and keeps column sums in registers.
// Threads past the end repeat the last row or group with their effects masked, so loads need no branches.
#include <deque>

#include "codegen/elements.h"
#include "codegen/emit.h"
#include "codegen/gpu_block.h"
#include "codegen/sizes.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace bide {
namespace {

class GpuEmitter {
 public:
  GpuEmitter(const KernelAnalysis& analysis, const GpuSchedule& schedule, Lanes& lanes, Value words, GpuBlock& block)
      : analysis_(analysis),
        schedule_(schedule),
        lanes_(lanes),
        builder_(lanes.builder()),
        elements_(analysis, lanes, /*gpu=*/true, words),
        block_(block) {}

  void emit() {
    if (!analysis_.columnReductions.empty()) return emitColumns();
    if (analysis_.stages.empty()) return emitLoop();
    RowPosition row = rowAt(block_.block * schedule_.rowsPerBlock + block_.rowInBlock);
    SmallVector<Position> held = heldPositions(row, block_.threadInRow);
    reduceRow(row, held);
    if (!analysis_.stores.empty()) {
      sweep(row, held, {}, [&](MutableArrayRef<Position> positions, ValueRange) {
        elements_.store(positions);
        return Lanes::Carried();
      });
    }
    storeRow(row);
  }

 private:
  using Visitor = function_ref<Lanes::Carried(MutableArrayRef<Position>, ValueRange)>;

  /// `index` limited to [0, end), and whether it was in there.
  std::pair<Expr, Value> clamp(const Expr& index, const Expr& end, const Expr& extent) {
    Value active = lanes_.inRange(index, end);
    if (!active) return {index, {}};
    return {lanes_.variable(lanes_.apply<arith::MinUIOp>(lanes_.index(index), lanes_.index(end - 1)), extent), active};
  }

  RowPosition rowAt(const Expr& index) {
    auto [row, active] = clamp(index, analysis_.rows, analysis_.rows);
    // As one variable, the row's terms cancel where a shifted address is formed.
    if (schedule_.shifted) row = lanes_.variable(lanes_.index(row), analysis_.rows);
    return {.row = row, .active = active};
  }

  Position positionAt(RowPosition& row, const Expr& index) {
    Expr shift = 0;
    if (schedule_.shifted) {
      Expr start = row.row * analysis_.columns;
      shift = start - lanes_.count() * lanes_.variable(lanes_.index(lanes_.ranges().div(start, lanes_.count())),
                                                       analysis_.rows * analysis_.columns);
    }
    auto [group, active] = clamp(index, schedule_.groups, schedule_.groups);
    Expr column = group * lanes_.count() + lanes_.lane() - shift;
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
      elements_.store(positions);
    });
  }

  /// Visits this thread's share of a row.
  Lanes::Carried sweep(RowPosition& row, MutableArrayRef<Position> held, ValueRange initial, Visitor visit) {
    if (!held.empty()) return visit(held, initial);
    int64_t stride = schedule_.threadsPerRow * schedule_.unroll;
    Expr rounds = Ranges().ceilDiv(schedule_.groups, stride);
    Value begin = lanes_.index(0);
    return lanes_.loop(begin, lanes_.index(rounds), initial, [&](Value round, ValueRange carried) {
      Expr first = lanes_.variable(round, rounds) * stride + block_.threadInRow;
      auto positions = llvm::map_to_vector(
          llvm::seq(schedule_.unroll), [&](int64_t i) { return positionAt(row, first + i * schedule_.threadsPerRow); });
      return visit(positions, carried);
    });
  }

  void reduceRow(RowPosition& row, MutableArrayRef<Position> held) {
    for (auto [stage, reductions] : llvm::enumerate(analysis_.stages)) {
      elements_.prepareRow(row, stage);
      auto kinds = llvm::map_to_vector(reductions, [](RowReduceOp op) { return op.getKind(); });
      auto initial = llvm::map_to_vector(
          reductions, [&](RowReduceOp op) { return elements_.identity(op.getKind(), op.getType()); });
      Lanes::Carried totals = sweep(row, held, initial, [&](MutableArrayRef<Position> positions, ValueRange carried) {
        Lanes::Carried sums(carried);
        for (Position& position : positions) {
          for (auto [op, kind, sum] : llvm::zip(reductions, kinds, sums)) {
            Value part = lanes_.reduce(kind, elements_.contribution(position, kind, op->getOperand(0)));
            sum = combine(builder_, kind, sum, part);
          }
        }
        return sums;
      });
      totals = block_.reduceRow(kinds, totals,
                                /*again=*/!analysis_.columnReductions.empty() && analysis_.stages.size() == 1);
      for (auto [op, total] : llvm::zip(reductions, totals)) row.values[op->getResult(0)] = total;
    }
    elements_.prepareRow(row, analysis_.stages.size());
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
    Lanes::Carried sums;
    for (size_t i = 0; i < columns.size(); ++i) {
      for (ColumnReduceOp op : analysis_.columnReductions)
        sums.push_back(lanes_.spread(elements_.identity(op.getKind(), op.getValue().getType())));
    }
    int64_t rounds = llvm::divideCeilSigned(analysis_.chunk, schedule_.rowsPerBlock * schedule_.unroll);
    Value begin = lanes_.index(0);
    sums = lanes_.loop(begin, lanes_.index(rounds), sums, [&](Value round, ValueRange carried) {
      return addRows(chunk, lanes_.variable(round, rounds), columns, Lanes::Carried(carried));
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

  /// One round of a column reduction.
  Lanes::Carried addRows(const Expr& chunk, const Expr& round, ArrayRef<Position> columns, Lanes::Carried sums) {
    std::deque<RowPosition> rows;
    SmallVector<Position> positions;
    for (int64_t i = 0; i < schedule_.unroll; ++i) {
      Expr inChunk = (round * schedule_.unroll + i) * schedule_.rowsPerBlock + block_.rowInBlock;
      RowPosition& row = rows.emplace_back(rowAt(chunk * analysis_.chunk + inChunk));
      row.active = lanes_.both(row.active, lanes_.inRange(inChunk, analysis_.chunk));
      llvm::append_range(positions, columns);
      MutableArrayRef<Position> held = MutableArrayRef(positions).take_back(columns.size());
      for (Position& position : held) position.row = &row;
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
  Lanes& lanes_;
  ImplicitLocOpBuilder& builder_;
  Elements elements_;
  GpuBlock& block_;
};

}  // namespace

void emitForGpu(const KernelAnalysis& analysis, const compiler::Target& target, ModuleOp module,
                compiler::Kernel& kernel) {
  GpuSchedule schedule(analysis, target);
  kernel.tasks = toSize(schedule.blocks);
  kernel.threadsPerBlock = static_cast<int>(schedule.threads());

  auto builder = ImplicitLocOpBuilder::atBlockEnd(analysis.kernel.getLoc(), module.getBody());
  MLIRContext* context = module.getContext();
  auto function = LLVM::LLVMFuncOp::create(
      builder, kernel.name,
      LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(context), {LLVM::LLVMPointerType::get(context)}));
  Type run = LLVM::LLVMArrayType::get(builder.getI64Type(), analysis.wordCount());
  function.setArgAttr(0, LLVM::LLVMDialect::getByValAttrName(),
                      TypeAttr::get(LLVM::LLVMArrayType::get(run, kernel.batch)));
  function.setArgAttr(0, LLVM::LLVMDialect::getAlignAttrName(), builder.getI64IntegerAttr(sizeof(int64_t)));
  function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(), builder.getUnitAttr());
  function->setAttr(NVVM::NVVMDialect::getMaxntidAttrName(),
                    builder.getDenseI32ArrayAttr({kernel.threadsPerBlock, 1, 1}));
  Block* entry = function.addEntryBlock(builder);
  builder.setInsertionPointToStart(entry);
  Value words = entry->getArgument(0);
  if (kernel.batch > 1) {
    words = LLVM::GEPOp::create(builder, words.getType(), run, words,
                                ValueRange(NVVM::BlockIdYOp::create(builder, builder.getI32Type())));
  }

  Lanes lanes(builder, schedule.lanes, builder.getIntegerType(analysis.narrowIndices ? 32 : 64));
  GpuBlock block(schedule, lanes, module, kernel.name);
  GpuEmitter(analysis, schedule, lanes, words, block).emit();
  LLVM::ReturnOp::create(builder, ValueRange());
}

}  // namespace bide
