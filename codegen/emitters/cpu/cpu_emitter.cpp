// A task is a tile of columns in one row, or in one chunk of rows if there are column reductions.
// A row that is reduced is one tile, and is passed over once for each stage, while it is in the cache.
#include "codegen/emitters/element_emitter.h"
#include "codegen/emitters/emit.h"
#include "codegen/import/type_conversion.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kTileColumns = 4096;
/// A square of this side uses all of each cache line that it reads across.
constexpr int64_t kTransposedTile = 32;
/// A sum starts afresh after this many vectors, so that its rounding errors stay small.
constexpr int64_t kVectorsPerPartialSum = 64;
constexpr int64_t kSumsSideBySide = 4;
constexpr int64_t kRowsAtOnce = 4;
constexpr int64_t kElementsPerThread = 32768;
constexpr int64_t kMaxScratchBytes = int64_t{512} << 10;

/// Whether each row's scattered stores stay in a stretch of memory of its own, so that threads can share the rows out.
bool scattersWithinRows(const KernelAnalysis& analysis) {
  auto staysInRow = [&](StoreOp store) {
    Ranges ranges({analysis.rows, analysis.columns});
    for (Value index : store.getIndices()) {
      auto check = index.getDefiningOp<CheckIndexOp>();
      if (!check) return false;
      ranges.add(check.getSize()[0]);
    }
    const Expr& address = store.getAddress()[0];
    std::optional<Expr> stride = address.strideOf(0);
    return store.getIndices().empty() || (stride && ranges.isWithin(address - *stride * Expr::dim(0), *stride));
  };
  return analysis.rowStores.empty() && analysis.columnReductions.empty() && llvm::all_of(analysis.stores, staysInRow);
}

bool doesLittle(const KernelAnalysis& analysis) {
  constexpr size_t kFewOps = 16;
  return analysis.kernel.getBody()->getOperations().size() <= kFewOps;
}

bool hasLongDenseRows(const KernelAnalysis& analysis) {
  constexpr int64_t kLongRow = 256;
  auto isAlongRow = [](Operation* access) { return KernelAnalysis::stepOf(access, 1) == 1; };
  return analysis.columns.estimate() >= kLongRow && llvm::all_of(analysis.accesses, isAlongRow);
}

/// A reduction with little else to do goes only as fast as each addition can follow the one before.
bool waitsForItsSums(const KernelAnalysis& analysis) {
  return analysis.stages.size() == 1 && analysis.stores.empty() && doesLittle(analysis) && hasLongDenseRows(analysis);
}

/// Likewise for the steps of erf's two polynomials, between which those of a second register can go.
bool waitsForErf(const KernelAnalysis& analysis) {
  return analysis.stages.empty() && !analysis.kernel.getBody()->getOps<math::ErfOp>().empty() &&
         hasLongDenseRows(analysis);
}

class CpuEmitter {
 public:
  CpuEmitter(const KernelAnalysis& analysis, VectorBuilder& lanes, Value words)
      : analysis_(analysis),
        lanes_(lanes),
        builder_(lanes.builder()),
        elements_(analysis, lanes, /*gpu=*/false, words) {
    auto isTransposed = [](Operation* access) {
      return KernelAnalysis::stepOf(access, 0) == 1 && KernelAnalysis::stepOf(access, 1) >= kTransposedTile;
    };
    if (!analysis.columnReductions.empty()) {
      rowsPerTask_ = analysis.chunk;
    } else if (analysis.stages.empty() && !analysis.hasIndirectStores &&
               llvm::any_of(analysis.accesses, isTransposed)) {
      rowsPerTask_ = tileColumns_ = kTransposedTile;
    }
    bool tiled =
        analysis.stages.empty() && !analysis.hasIndirectStores && !Ranges().isLess(analysis.columns, tileColumns_ + 1);
    tiles_ = tiled ? Ranges().ceilDiv(analysis.columns, tileColumns_) : 1;
    rowBlocks_ = Ranges().ceilDiv(analysis.rows, rowsPerTask_);
    keepExpensiveValues();
  }

  Expr tasks() const { return rowBlocks_ * tiles_; }
  int64_t elementsPerTask() const { return rowsPerTask_ * (tiles_ == 1 ? analysis_.columns.estimate() : tileColumns_); }

  void emit(Value firstTask, Value endTask) {
    lanes_.loop(lanes_.toIndex(firstTask), lanes_.toIndex(endTask), {}, [&](Value number, ValueRange) {
      Expr task = lanes_.variable(number, tasks());
      tile_ = lanes_.ranges().mod(task, tiles_);
      Expr block = lanes_.ranges().div(task, tiles_);
      if (analysis_.columnReductions.empty() && rowsPerTask_ == 1) {
        emitRow(block, 0);
      } else {
        emitChunk(block);
      }
      return VectorBuilder::Carried();
    });
  }

 private:
  using Visitor = function_ref<VectorBuilder::Carried(Position&, ValueRange)>;
  /// A value that is computed in pass `stage`, and kept on the stack for the later passes.
  struct Kept {
    Value value;
    size_t stage;
    Value scratch;
  };

  Value least(const Expr& a, const Expr& b) { return lanes_.apply<arith::MinSIOp>(lanes_.index(a), lanes_.index(b)); }

  /// x86 takes eight instructions for a maximum that orders zeros, which eager's reductions do not.
  Value accumulate(ReduceKind kind, Value total, Value x) {
    if ((kind != ReduceKind::Max && kind != ReduceKind::Min) || !isa<FloatType>(getElementTypeOrSelf(x)))
      return combine(builder_, kind, total, x);
    auto beats = kind == ReduceKind::Max ? arith::CmpFPredicate::OGT : arith::CmpFPredicate::OLT;
    Value best = lanes_.select(arith::CmpFOp::create(builder_, beats, x, total), x, total);
    // All ones are a NaN.
    Type bits = lanes_.shaped(builder_.getIntegerType(getElementTypeOrSelf(x).getIntOrFloatBitWidth()), x);
    Value nan =
        arith::ExtSIOp::create(builder_, bits, arith::CmpFOp::create(builder_, arith::CmpFPredicate::UNO, x, x));
    return arith::BitcastOp::create(builder_, x.getType(),
                                    lanes_.apply<arith::OrIOp>(arith::BitcastOp::create(builder_, bits, best), nan));
  }

  void keepExpensiveValues() {
    if (!analysis_.columns.isConstant()) return;
    DenseMap<Value, std::pair<size_t, size_t>> passes;
    auto need = [&](Value value, std::pair<size_t, size_t> span) {
      auto& known = passes.try_emplace(value, span).first->second;
      known = {std::min(known.first, span.first), std::max(known.second, span.second)};
    };
    int64_t bytes = 0;
    for (Operation& op : llvm::reverse(*analysis_.kernel.getBody())) {
      size_t pass = isa<RowReduceOp>(op) ? analysis_.stageOf(op.getResult(0)) - 1 : analysis_.stages.size();
      std::pair span(pass, pass);
      if (op.getNumResults() == 1 && !isa<RowReduceOp>(op)) span = passes.lookup(op.getResult(0));
      bool expensive = isa<math::MathDialect>(op.getDialect()) && !isa<math::FmaOp, math::AbsFOp>(op);
      if (expensive && span.first != span.second && analysis_.variesByColumn(op.getResult(0))) {
        Value value = op.getResult(0);
        bytes += analysis_.columns.constantPart() * bytesPerElement(value.getType());
        if (bytes > kMaxScratchBytes) return;
        Value scratch = LLVM::AllocaOp::create(builder_, LLVM::LLVMPointerType::get(builder_.getContext()),
                                               value.getType(), lanes_.index(analysis_.columns), 64);
        kept_.push_back({.value = value, .stage = span.first, .scratch = scratch});
        span.second = span.first;
      }
      for (Value operand : op.getOperands()) need(operand, span);
    }
  }

  /// Visits the whole vectors of this task's tile, and then the masked rest.
  VectorBuilder::Carried forEachColumn(RowPosition& row, ValueRange initial, Visitor visit,
                                       ArrayRef<RowReduceOp> reductions = {}) {
    int64_t width = lanes_.count();
    Expr whole = Ranges().div(analysis_.columns, width);
    Expr perTile = tiles_ == 1 ? whole + 1 : tileColumns_ / width;
    Value begin = lanes_.index(tile_ * perTile);
    VectorBuilder::Carried carried(initial);
    auto sweep = [&](Value first, Value end) {
      return lanes_.loop(first, end, initial, [&](Value vector, ValueRange inner) {
        Position position{.row = &row, .column = lanes_.variable(vector, whole) * width + lanes_.lane()};
        return visit(position, inner);
      });
    };
    if (!reductions.empty() && whole.estimate() > 2 * kVectorsPerPartialSum) {
      Expr parts = Ranges().ceilDiv(whole, kVectorsPerPartialSum);
      carried = lanes_.loop(begin, lanes_.index(parts), initial, [&](Value part, ValueRange totals) {
        Expr first = lanes_.variable(part, parts) * kVectorsPerPartialSum;
        Value start = lanes_.index(first);
        VectorBuilder::Carried sums = sweep(start, least(first + kVectorsPerPartialSum, whole));
        for (auto [op, total, sum] : llvm::zip(reductions, totals, sums))
          sum = combine(builder_, RowReduceOp(op).getKind(), total, sum);
        return sums;
      });
    } else if (whole != 0) {
      carried = sweep(begin, least((tile_ + 1) * perTile, whole));
    }
    if (whole * width == analysis_.columns) return carried;
    Value rest = lanes_.index(whole);
    Value end = least((tile_ + 1) * perTile, Ranges().ceilDiv(analysis_.columns, width));
    return lanes_.loop(rest, end, carried, [&](Value, ValueRange inner) {
      Expr column = whole * width + lanes_.lane();
      Position position{.row = &row, .column = column, .inside = lanes_.inRange(column, analysis_.columns)};
      return visit(position, inner);
    });
  }

  VectorBuilder::Carried pass(RowPosition& row, size_t stage, ValueRange initial, Visitor visit) {
    elements_.prepareRow(row, stage);
    return forEachColumn(
        row, initial,
        [&](Position& position, ValueRange carried) {
          auto access = [&](const Kept& kept) {
            return Access{.base = kept.scratch,
                          .type = kept.value.getType(),
                          .address = position.column,
                          .mask = position.inside};
          };
          for (const Kept& kept : kept_) {
            if (kept.stage < stage) position.values[kept.value] = elements_.memory().load(access(kept));
          }
          for (const Kept& kept : kept_) {
            if (kept.stage == stage) elements_.memory().store(access(kept), elements_.at(position, kept.value));
          }
          return visit(position, carried);
        },
        stage < analysis_.stages.size() ? ArrayRef(analysis_.stages[stage]) : ArrayRef<RowReduceOp>());
  }

  /// Adds positions of one column, in order, to the chunk's partial results.
  void reduceColumns(MutableArrayRef<Position> positions, const Expr& chunk) {
    for (ColumnReduceOp op : analysis_.columnReductions) {
      Access partial = elements_.partial(op, chunk, positions[0].column, positions[0].inside);
      Value total = lanes_.spread(elements_.memory().load(partial));
      for (Position& position : positions)
        total = accumulate(op.getKind(), total, lanes_.spread(elements_.at(position, op.getValue())));
      elements_.memory().store(partial, total);
    }
  }

  /// For a kernel that only reduces columns, and would spend its time on loading and storing the partial results.
  void reduceRowsAtOnce(const Expr& first, const Expr& chunk) {
    SmallVector<RowPosition> rows;
    for (int64_t i = 0; i < kRowsAtOnce; ++i) elements_.prepareRow(rows.emplace_back(RowPosition{.row = first + i}), 0);
    forEachColumn(rows[0], {}, [&](Position& position, ValueRange) {
      auto positions = llvm::map_to_vector(rows, [&](RowPosition& row) {
        return Position{.row = &row, .column = position.column, .inside = position.inside};
      });
      reduceColumns(positions, chunk);
      return VectorBuilder::Carried();
    });
  }

  void emitRow(const Expr& index, const Expr& chunk) {
    RowPosition row{.row = index};
    for (auto [stage, reductions] : llvm::enumerate(analysis_.stages)) {
      auto initial = llvm::map_to_vector(
          reductions, [&](RowReduceOp op) { return lanes_.spread(elements_.identity(op.getKind(), op.getType())); });
      VectorBuilder::Carried totals = pass(row, stage, initial, [&](Position& position, ValueRange sums) {
        VectorBuilder::Carried next;
        for (auto [reduction, sum] : llvm::zip(reductions, sums)) {
          RowReduceOp op = reduction;
          next.push_back(accumulate(op.getKind(), sum, elements_.contribution(position, op.getKind(), op.getValue())));
        }
        return next;
      });
      for (auto [reduction, total] : llvm::zip(reductions, totals)) {
        RowReduceOp op = reduction;
        row.values[op] = lanes_.reduce(op.getKind(), total);
      }
    }
    elements_.prepareRow(row, analysis_.stages.size());
    if (!analysis_.stores.empty() || !analysis_.columnReductions.empty()) {
      pass(row, analysis_.stages.size(), {}, [&](Position& position, ValueRange) {
        reduceColumns(position, chunk);
        elements_.store(position);
        return VectorBuilder::Carried();
      });
    }
    elements_.storeRow(row, {});
  }

  void emitChunk(const Expr& chunk) {
    RowPosition none;
    forEachColumn(none, {}, [&](Position& position, ValueRange) {
      for (ColumnReduceOp op : analysis_.columnReductions) {
        elements_.memory().store(elements_.partial(op, chunk, position.column, position.inside),
                                 elements_.identity(op.getKind(), op.getValue().getType()));
      }
      return VectorBuilder::Carried();
    });
    Value begin = lanes_.index(chunk * rowsPerTask_);
    if (analysis_.stages.empty() && analysis_.stores.empty() && analysis_.rowStores.empty() &&
        rowsPerTask_ % kRowsAtOnce == 0 && analysis_.rows.estimate() >= kRowsAtOnce && doesLittle(analysis_)) {
      Expr groups = Ranges().div(analysis_.rows, kRowsAtOnce);
      int64_t perTask = rowsPerTask_ / kRowsAtOnce;
      Value end = least((chunk + 1) * perTask, groups);
      lanes_.loop(lanes_.index(chunk * perTask), end, {}, [&](Value group, ValueRange) {
        reduceRowsAtOnce(lanes_.variable(group, groups) * kRowsAtOnce, chunk);
        return VectorBuilder::Carried();
      });
      if (groups * kRowsAtOnce == analysis_.rows) return;
      begin = lanes_.apply<arith::MulIOp>(end, lanes_.index(kRowsAtOnce));
    }
    lanes_.loop(begin, least((chunk + 1) * rowsPerTask_, analysis_.rows), {}, [&](Value row, ValueRange) {
      emitRow(lanes_.variable(row, analysis_.rows), chunk);
      return VectorBuilder::Carried();
    });
  }

  const KernelAnalysis& analysis_;
  VectorBuilder& lanes_;
  ImplicitLocOpBuilder& builder_;
  ElementEmitter elements_;
  int64_t rowsPerTask_ = 1;
  int64_t tileColumns_ = kTileColumns;
  Expr tiles_;
  Expr rowBlocks_;
  Expr tile_;
  SmallVector<Kept> kept_;
};

}  // namespace

void emitForCpu(const KernelAnalysis& analysis, int64_t vectorBytes, ModuleOp module, compiler::Kernel& kernel) {
  auto builder = ImplicitLocOpBuilder::atBlockEnd(analysis.kernel.getLoc(), module.getBody());
  MLIRContext* context = module.getContext();
  Type i64 = builder.getI64Type();
  auto function = LLVM::LLVMFuncOp::create(
      builder, kernel.name,
      LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(context), {LLVM::LLVMPointerType::get(context), i64, i64}));
  Block* entry = function.addEntryBlock(builder);
  builder.setInsertionPointToStart(entry);

  auto width =
      std::min<int64_t>(vectorBytes / 4, static_cast<int64_t>(llvm::PowerOf2Ceil(analysis.columns.estimate())));
  if (waitsForItsSums(analysis)) width *= kSumsSideBySide;
  if (waitsForErf(analysis)) width *= 2;
  // Narrow indices pay only in vectors; as addresses they would each need widening.
  bool gathers =
      llvm::any_of(analysis.accesses, [](Operation* access) { return KernelAnalysis::stepOf(access, 1) != 1; });
  VectorBuilder lanes(builder, std::max<int64_t>(width, 1),
                      builder.getIntegerType(analysis.narrowIndices && gathers ? 32 : 64));
  CpuEmitter emitter(analysis, lanes, entry->getArgument(0));
  emitter.emit(entry->getArgument(1), entry->getArgument(2));
  LLVM::ReturnOp::create(builder, ValueRange());

  kernel.tasks = toSize(emitter.tasks());
  kernel.grain = analysis.hasIndirectStores && !scattersWithinRows(analysis)
                     ? 0
                     : llvm::divideCeilSigned(kElementsPerThread, std::max<int64_t>(1, emitter.elementsPerTask()));
}

}  // namespace bide
