#include "codegen/emitters/element_emitter.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "passes/kernel_body.h"

using namespace mlir;

namespace bide {
namespace {

constexpr unsigned kGlobalMemory = 1;
constexpr int64_t kAnyExtent = int64_t{1} << 31;

Value readWord(ImplicitLocOpBuilder& builder, Value words, size_t number, Type type) {
  return LLVM::LoadOp::create(builder, type, wordAddress(builder, words, number), sizeof(int64_t));
}

}  // namespace

Value wordAddress(ImplicitLocOpBuilder& builder, Value words, size_t number) {
  return LLVM::GEPOp::create(builder, words.getType(), builder.getI64Type(), words,
                             ArrayRef<LLVM::GEPArg>{static_cast<int32_t>(number)});
}

void defineSymbols(const KernelAnalysis& analysis, VectorBuilder& lanes, Value words) {
  size_t next = analysis.kernel.getBody()->getNumArguments();
  for (int symbol : analysis.symbols)
    lanes.defineSymbol(symbol, readWord(lanes.builder(), words, next++, lanes.builder().getI64Type()));
}

ElementEmitter::ElementEmitter(const KernelAnalysis& analysis, VectorBuilder& lanes, bool gpu, Value words)
    : analysis_(analysis), lanes_(lanes), builder_(lanes.builder()), memory_(lanes, gpu) {
  Type pointer = LLVM::LLVMPointerType::get(builder_.getContext(), gpu ? kGlobalMemory : 0);
  for (BlockArgument argument : analysis.kernel.getBody()->getArguments()) {
    Type type = isa<BufferType>(argument.getType()) ? pointer : argument.getType();
    invariants_[argument] = readWord(builder_, words, argument.getArgNumber(), type);
  }
  defineSymbols(analysis, lanes, words);
  if (analysis.hasChecks) errorFlags_ = readWord(builder_, words, analysis.wordCount() - 1, pointer);

  RowPosition anyRow;
  Position anywhere{.row = &anyRow};
  for (Operation& op : *analysis.kernel.getBody()) {
    Value value = op.getNumResults() == 1 ? op.getResult(0) : Value();
    if (value && !analysis.variesByRow(value) && !analysis.variesByColumn(value)) at(anywhere, value);
  }
}

Value ElementEmitter::at(Position& position, Value value) {
  auto* values = &invariants_;
  if (analysis_.variesByRow(value)) values = &position.row->values;
  if (analysis_.variesByColumn(value)) values = &position.values;
  if (Value known = values->lookup(value)) return known;
  Value result = compute(position, value.getDefiningOp());
  return (*values)[value] = result;
}

void ElementEmitter::prepareRow(RowPosition& row, size_t stage) {
  Position anywhere{.row = &row};
  for (Operation& op : *analysis_.kernel.getBody()) {
    Value value = op.getNumResults() == 1 ? op.getResult(0) : Value();
    if (value && !analysis_.variesByColumn(value) && analysis_.stageOf(value) <= stage) at(anywhere, value);
  }
}

Exprs ElementEmitter::exprsAt(Position& position, Operation* op) {
  Exprs dims{position.row->row, position.column};
  for (Value index : indexOperands(op)) {
    auto check = index.getDefiningOp<CheckIndexOp>();
    dims.push_back(lanes_.variable(at(position, index), check ? check.getSize()[0] : kAnyExtent));
  }
  return lanes_.ranges().substitute(indexExprs(op), dims);
}

/// The lanes in which an op's operands are sound.
Value ElementEmitter::guardOf(Position& position, Operation* op, Value mask) {
  Value inside = analysis_.variesByColumn(op->getResult(0)) ? position.inside : Value();
  return lanes_.both(inside, mask ? at(position, mask) : Value());
}

Value ElementEmitter::checkIndex(Position& position, CheckIndexOp op) {
  Type i64 = builder_.getI64Type();
  Value index = at(position, op.getValue());
  const Expr& size = op.getSize()[0];
  Value limit = size.isConstant() ? lanes_.constant(i64, size.constantPart()) : lanes_.resize(lanes_.index(size), i64);
  Value bad = lanes_.compare(arith::CmpIPredicate::uge, index, limit);
  Value counts = lanes_.both(guardOf(position, op, op.getMask()), position.row->active);
  if (analysis_.variesByColumn(op)) counts = lanes_.both(counts, position.active);
  lanes_.when(lanes_.reduce(ReduceKind::Max, lanes_.both(bad, counts)), [&] {
    Type byte = builder_.getI8Type();
    for (Value flag : {at(position, op.getCode()), lanes_.constant(i64, 0)}) {
      LLVM::StoreOp::create(builder_, lanes_.constant(byte, 1),
                            LLVM::GEPOp::create(builder_, errorFlags_.getType(), byte, errorFlags_, ValueRange(flag)));
    }
  });
  return lanes_.select(bad, lanes_.constant(i64, 0), index);
}

Value ElementEmitter::compute(Position& position, Operation* op) {
  Type type = op->getResult(0).getType();
  if (auto load = dyn_cast<LoadOp>(op)) {
    Expr address = exprsAt(position, op)[0];
    Access access{.base = invariants_[load.getBuffer()],
                  .type = type,
                  .address = address,
                  .mask = guardOf(position, op, load.getMask())};
    return memory_.load(access, !analysis_.isOverwritten(load.getBuffer()));
  }
  if (isa<IndexOp>(op)) return lanes_.resize(lanes_.index(exprsAt(position, op)[0]), type);
  if (isa<InRangeOp>(op)) {
    Exprs test = exprsAt(position, op);
    Value inside = lanes_.inRange(test[0], test[1]);
    return inside ? inside : lanes_.constant(type, 1);
  }
  if (auto check = dyn_cast<CheckIndexOp>(op)) return checkIndex(position, check);
  if (auto philox = dyn_cast<PhiloxOp>(op)) {
    return emitPhilox(lanes_, at(position, philox.getSeed()), at(position, philox.getOffset()), exprsAt(position, op));
  }
  auto operands =
      lanes_.align(llvm::map_to_vector(op->getOperands(), [&](Value operand) { return at(position, operand); }));
  return cloneElementwise(builder_, op, operands, operands.empty() ? type : lanes_.shaped(type, operands[0]));
}

void ElementEmitter::prefetch(Position& position, LoadOp load) {
  Value base = addressOf(load.getBuffer());
  Value first = lanes_.resize(lanes_.index(lanes_.atLane(exprsAt(position, load)[0], 0)), builder_.getI64Type());
  Type element = builder_.getIntegerType(8 * bytesPerElement(load.getType()));
  NVVM::PrefetchOp::create(builder_,
                           NVVM::PrefetchCacheLevelAttr::get(builder_.getContext(), NVVM::PrefetchCacheLevel::L2),
                           NVVM::CacheEvictionPriorityAttr(),
                           LLVM::GEPOp::create(builder_, base.getType(), element, base, ValueRange(first)), Value());
}

Value ElementEmitter::maskOf(const Position& position) {
  return lanes_.both(position.inside, lanes_.both(position.active, position.row->active));
}

Value ElementEmitter::identity(ReduceKind kind, Type type) {
  return arith::ConstantOp::create(builder_, identityOf(kind, type));
}

Value ElementEmitter::contribution(Position& position, ReduceKind kind, Value value) {
  Value computed = lanes_.spread(at(position, value));
  return lanes_.select(maskOf(position), computed, identity(kind, value.getType()));
}

/// An update in place skips the elements whose indices are bad. Null for other kernels, whose results are dropped.
Value ElementEmitter::hasGoodIndices(Position& position) {
  Value good;
  if (llvm::none_of(analysis_.kernel.getTies(), [](int64_t tie) { return tie >= 0; })) return good;
  for (CheckIndexOp check : analysis_.kernel.getBody()->getOps<CheckIndexOp>()) {
    if (check.getMask()) continue;
    good = lanes_.both(good,
                       lanes_.compare(arith::CmpIPredicate::eq, at(position, check), at(position, check.getValue())));
  }
  return good;
}

void ElementEmitter::store(MutableArrayRef<Position> positions) {
  SmallVector<std::tuple<StoreOp, Access, Value>> writes;
  for (Position& position : positions) {
    Value mask = lanes_.both(maskOf(position), hasGoodIndices(position));
    for (StoreOp op : analysis_.stores) {
      Value value = at(position, op.getValue());
      Expr address = exprsAt(position, op)[0];
      Access access{
          .base = invariants_[op.getBuffer()], .type = op.getValue().getType(), .address = address, .mask = mask};
      writes.emplace_back(op, access, value);
    }
  }
  for (auto& [op, access, value] : writes) {
    if (op.getAccumulate()) {
      memory_.accumulate(access, value, op.getGreatest() ? ReduceKind::Max : ReduceKind::Sum);
    } else {
      memory_.store(access, value);
    }
  }
}

void ElementEmitter::storeRow(RowPosition& row, Value active) {
  Position anywhere{.row = &row};
  for (StoreOp op : analysis_.rowStores) {
    Value value = at(anywhere, op.getValue());
    Expr address = exprsAt(anywhere, op)[0];
    memory_.store({.base = invariants_[op.getBuffer()],
                   .type = value.getType(),
                   .address = address,
                   .mask = lanes_.both(active, row.active)},
                  value);
  }
}

Access ElementEmitter::partial(ColumnReduceOp reduce, const Expr& chunk, const Expr& column, Value mask) {
  return {.base = invariants_[reduce.getBuffer()],
          .type = reduce.getValue().getType(),
          .address = chunk * analysis_.columns + column,
          .mask = mask};
}

}  // namespace bide
