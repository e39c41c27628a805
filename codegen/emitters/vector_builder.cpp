#include "codegen/emitters/vector_builder.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace bide {

Expr VectorBuilder::variable(Value value, const Expr& extent) {
  if (extent == 1) return 0;
  variables_.push_back(toIndex(value));
  return ranges_.add(extent);
}

bool VectorBuilder::varies(const Expr& expr) const {
  bool found = false;
  expr.walk([&](const Atom& atom) {
    found |= atom.kind == Atom::Kind::Dim && (atom.index == 0 || isVector(variables_[atom.index]));
  });
  return found;
}

Expr VectorBuilder::atLane(const Expr& expr, int64_t lane) const {
  Exprs dims = identityIndex(variables_.size());
  dims[0] = lane;
  return ranges().substitute(expr, dims);
}

Value VectorBuilder::index(const Atom& atom) {
  if (atom.kind == Atom::Kind::Symbol) return symbols_.at(atom.index);
  if (atom.kind == Atom::Kind::Dim && atom.index != 0) return variables_[atom.index];
  if (atom.kind == Atom::Kind::Dim) {
    auto steps =
        llvm::map_to_vector(llvm::seq(count_), [&](int64_t lane) { return APInt(indexType_.getWidth(), lane); });
    return arith::ConstantOp::create(builder_, DenseElementsAttr::get(cast<VectorType>(vectorOf(indexType_)), steps));
  }
  Value lhs = index(atom.lhs);
  Value rhs = index(atom.rhs);
  bool isDiv = atom.kind == Atom::Kind::Div;
  if (ranges().isNonNegative(atom.lhs))
    return isDiv ? apply<arith::DivUIOp>(lhs, rhs) : apply<arith::RemUIOp>(lhs, rhs);
  // For a negative x, x floordiv n = ~(~x / n).
  Value sign = apply<arith::ShRSIOp>(lhs, constant(indexType_, indexType_.getWidth() - 1));
  Value quotient = apply<arith::XOrIOp>(apply<arith::DivUIOp>(apply<arith::XOrIOp>(lhs, sign), rhs), sign);
  return isDiv ? quotient : apply<arith::SubIOp>(lhs, apply<arith::MulIOp>(quotient, rhs));
}

Value VectorBuilder::index(const Expr& expr) {
  // What is the same in all lanes is summed first, as numbers.
  std::array<Value, 2> sums{constant(indexType_, 0), Value()};
  for (const Term& term : expr.terms()) {
    Value value = constant(indexType_, term.coefficient);
    for (const Atom& atom : term.factors) value = apply<arith::MulIOp>(index(atom), value);
    Value& sum = sums.at(isVector(value) ? 1 : 0);
    sum = sum ? apply<arith::AddIOp>(value, sum) : value;
  }
  Value uniform = apply<arith::AddIOp>(sums[0], constant(indexType_, expr.constantPart()));
  return sums[1] ? apply<arith::AddIOp>(sums[1], uniform) : uniform;
}

Value VectorBuilder::inRange(const Expr& expr, const Expr& size) {
  if (ranges().isWithin(expr, size)) return {};
  // An aligned run of lanes is inside or outside as a whole.
  bool whole = isContiguous(expr) && size.exactDiv(count_) && (expr - lane()).exactDiv(count_);
  return compare(arith::CmpIPredicate::ult, index(whole ? expr - lane() : expr), index(size));
}

Value VectorBuilder::resize(Value integer, Type element) {
  unsigned from = getElementTypeOrSelf(integer).getIntOrFloatBitWidth();
  Type type = shaped(element, integer);
  if (from == element.getIntOrFloatBitWidth()) return integer;
  if (from > element.getIntOrFloatBitWidth()) return builder_.createOrFold<arith::TruncIOp>(type, integer);
  return from == 1 ? builder_.createOrFold<arith::ExtUIOp>(type, integer)
                   : builder_.createOrFold<arith::ExtSIOp>(type, integer);
}

Value VectorBuilder::constant(Type type, int64_t value) {
  APInt bits = APInt(64, value, /*isSigned=*/true).zextOrTrunc(type.getIntOrFloatBitWidth());
  return arith::ConstantOp::create(builder_, IntegerAttr::get(type, bits));
}

Value VectorBuilder::spread(Value value) {
  if (isVector(value) || count_ == 1) return value;
  auto type = cast<VectorType>(vectorOf(value.getType()));
  if (auto number = value.getDefiningOp<arith::ConstantOp>()) {
    return arith::ConstantOp::create(builder_, DenseElementsAttr::get(type, Attribute(number.getValue())));
  }
  Value poison = LLVM::PoisonOp::create(builder_, type);
  Value first = LLVM::InsertElementOp::create(builder_, poison, value, constant(builder_.getI32Type(), 0));
  return LLVM::ShuffleVectorOp::create(builder_, first, poison, SmallVector<int32_t>(count_, 0));
}

SmallVector<Value, 3> VectorBuilder::align(ValueRange values) {
  bool vector = llvm::any_of(values, isVector);
  return llvm::map_to_vector<3>(values, [&](Value value) { return vector ? spread(value) : value; });
}

Value VectorBuilder::extract(Value value, int64_t lane) {
  return isVector(value) ? LLVM::ExtractElementOp::create(builder_, value, constant(builder_.getI32Type(), lane))
                         : value;
}

Value VectorBuilder::assemble(function_ref<Value(int64_t)> element) {
  if (count_ == 1) return element(0);
  Value vector;
  for (int64_t lane = 0; lane < count_; ++lane) {
    Value value = element(lane);
    if (!vector) vector = LLVM::PoisonOp::create(builder_, vectorOf(value.getType()));
    vector = LLVM::InsertElementOp::create(builder_, vector, value, constant(builder_.getI32Type(), lane));
  }
  return vector;
}

Value VectorBuilder::reduce(ReduceKind kind, Value value) {
  if (!isVector(value)) return value;
  for (auto half = static_cast<int32_t>(count_ / 2); half > 1; half /= 2) {
    auto part = [&](int32_t first) {
      return LLVM::ShuffleVectorOp::create(builder_, value, value, llvm::to_vector(llvm::seq(first, first + half)));
    };
    Value low = part(0);
    value = combine(builder_, kind, low, part(half));
  }
  Value first = extract(value, 0);
  return combine(builder_, kind, first, extract(value, 1));
}

Value VectorBuilder::compare(arith::CmpIPredicate predicate, Value a, Value b) {
  auto operands = align({a, b});
  return arith::CmpIOp::create(builder_, predicate, operands[0], operands[1]);
}

Value VectorBuilder::both(Value a, Value b) {
  if (!a || !b) return a ? a : b;
  return apply<arith::AndIOp>(a, b);
}

Value VectorBuilder::select(Value mask, Value yes, Value no) {
  if (!mask) return yes;
  auto operands = align({mask, yes, no});
  return arith::SelectOp::create(builder_, isVector(mask) ? operands[0] : mask, operands[1], operands[2]);
}

void VectorBuilder::when(Value mask, function_ref<void()> yes, function_ref<void()> no) {
  if (!mask) return yes();
  auto branch = scf::IfOp::create(builder_, mask, static_cast<bool>(no));
  OpBuilder::InsertionGuard guard(builder_);
  builder_.setInsertionPoint(branch.thenYield());
  yes();
  if (!no) return;
  builder_.setInsertionPoint(branch.elseYield());
  no();
}

VectorBuilder::Carried VectorBuilder::loop(Value begin, Value end, ValueRange carried,
                                           function_ref<Carried(Value, ValueRange)> body) {
  auto loop = scf::ForOp::create(builder_, begin, end, constant(begin.getType(), 1), carried,
                                 [](OpBuilder&, Location, Value, ValueRange) {});
  OpBuilder::InsertionGuard guard(builder_);
  builder_.setInsertionPointToStart(loop.getBody());
  scf::YieldOp::create(builder_, body(loop.getInductionVar(), loop.getRegionIterArgs()));
  return loop.getResults();
}

}  // namespace bide
