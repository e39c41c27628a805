// MLIR's own polynomial approximations are wrong on large and denormal inputs, so they are not used.
#include <numbers>

#include "codegen/backend/host_jit.h"
#include "codegen/emitters/vector_builder.h"
#include "codegen/lowering/lower.h"
#include "passes/short_math.h"

using namespace mlir;

namespace bide {
namespace {

/// The C name of a function that has no instruction, or nothing.
std::string libraryName(Operation* op) {
  if (!isa<math::MathDialect>(op->getDialect()) && !isa<arith::RemFOp>(op)) return {};
  if (isa<math::FmaOp, math::AbsFOp, math::AbsIOp, math::CopySignOp, math::SqrtOp, math::FloorOp, math::CeilOp,
          math::TruncOp, math::RoundEvenOp>(op)) {
    return {};
  }
  std::string name = op->getName().stripDialect().str();
  if (isa<math::PowFOp>(op)) name = "pow";
  if (isa<arith::RemFOp>(op)) name = "fmod";
  return getElementTypeOrSelf(op->getResult(0)).isF32() ? name + "f" : name;
}

bool isApproximate(Operation* op) {
  auto flags = dyn_cast<arith::ArithFastMathInterface>(op);
  return flags && bitEnumContainsAll(flags.getFastMathFlagsAttr().getValue(), arith::FastMathFlags::afn);
}

int64_t laneCount(Type type) { return isa<VectorType>(type) ? cast<VectorType>(type).getNumElements() : 1; }

/// Replaces each op for which `rewrite` gives a value.
void rewriteAll(ModuleOp module, function_ref<Value(VectorBuilder&, Operation*)> rewrite) {
  module.walk([&](Operation* op) {
    if (op->getNumResults() != 1 || !op->hasTrait<OpTrait::Elementwise>()) return;
    ImplicitLocOpBuilder builder(op->getLoc(), op);
    VectorBuilder lanes(builder, laneCount(op->getResult(0).getType()), builder.getI32Type());
    if (Value replacement = rewrite(lanes, op)) {
      op->getResult(0).replaceAllUsesWith(replacement);
      op->erase();
    }
  });
}

Value callPerLane(VectorBuilder& lanes, ModuleOp module, StringRef name, Operation* op) {
  return lanes.assemble([&](int64_t lane) {
    auto arguments =
        llvm::map_to_vector(op->getOperands(), [&](Value operand) { return lanes.extract(operand, lane); });
    return callExternal(lanes.builder(), module, name, arguments[0].getType(), arguments);
  });
}

/// Calls glibc's vector form of a function, a register at a time. Null if there is none.
Value callPerRegister(VectorBuilder& lanes, ModuleOp module, StringRef name, Operation* op, int64_t vectorBytes) {
  ImplicitLocOpBuilder& builder = lanes.builder();
  auto width = static_cast<int32_t>(vectorBytes / bytesPerElement(op->getResult(0).getType()));
  auto count = static_cast<int32_t>(lanes.count());
  // The vector function ABI names SSE, AVX2 and AVX-512 by the letters b, d and e.
  std::string symbol = std::string("_ZGV") + "bde"[llvm::Log2_64(vectorBytes / 16)] + "N" + std::to_string(width) +
                       std::string(op->getNumOperands(), 'v') + "_" + name.str();
  if (count < 4 || !hostHasSymbol(symbol)) return {};
  SmallVector<Value> parts;
  for (int32_t first = 0; first < count; first += width) {
    auto picked = llvm::map_to_vector(llvm::seq(width), [&](int32_t lane) { return (first + lane) % count; });
    auto arguments = llvm::map_to_vector(op->getOperands(), [&](Value operand) -> Value {
      return LLVM::ShuffleVectorOp::create(builder, operand, operand, picked);
    });
    parts.push_back(callExternal(builder, module, symbol, arguments[0].getType(), arguments));
  }
  for (; parts.size() > 2; width *= 2) {
    auto both = llvm::to_vector(llvm::seq(2 * width));
    for (size_t pair = 0; pair < parts.size() / 2; ++pair)
      parts[pair] = LLVM::ShuffleVectorOp::create(builder, parts[2 * pair], parts[2 * pair + 1], both);
    parts.truncate(parts.size() / 2);
  }
  return LLVM::ShuffleVectorOp::create(builder, parts.front(), parts.back(), llvm::to_vector(llvm::seq(count)));
}

/// Adding this rounds a float32 to a whole number, and leaves that in the low bits.
constexpr double kRounder = 0x1.8p23;

Value float32(VectorBuilder& lanes, double value) {
  ImplicitLocOpBuilder& builder = lanes.builder();
  return lanes.spread(arith::ConstantOp::create(builder, builder.getF32FloatAttr(static_cast<float>(value))));
}

/// The highest power comes first.
Value polynomial(VectorBuilder& lanes, ArrayRef<double> coefficients, Value x) {
  Value sum = float32(lanes, coefficients.front());
  for (double coefficient : coefficients.drop_front())
    sum = math::FmaOp::create(lanes.builder(), sum, x, float32(lanes, coefficient));
  return sum;
}

/// e^x in float32, within one unit in the last place. Inline, since softmax is full of it, and of minus infinity,
/// for which the library leaves its fast path.
Value inlineExp(VectorBuilder& lanes, Value x) {
  ImplicitLocOpBuilder& builder = lanes.builder();
  Type i32 = builder.getI32Type();
  auto number = [&](double value) { return float32(lanes, value); };
  auto fma = [&](Value a, Value b, Value c) -> Value { return math::FmaOp::create(builder, a, b, c); };
  auto less = [&](Value a, Value b) -> Value {
    return arith::CmpFOp::create(builder, arith::CmpFPredicate::OLT, a, b);
  };
  Value vanishes = less(x, number(-104));
  x = lanes.select(vanishes, number(0), lanes.select(less(number(89), x), number(89), x));
  // x = n ln 2 + r.
  Value shifted = fma(x, number(std::numbers::log2e), number(kRounder));
  Value n = lanes.apply<arith::SubFOp>(shifted, number(kRounder));
  constexpr double kLn2High = 0x1.62e4p-1;
  Value r = fma(n, number(kLn2High - std::numbers::ln2), fma(n, number(-kLn2High), x));
  Value series = polynomial(lanes, {1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 1.0 / 2, 1, 1}, r);
  // Scaling by 2^n in two halves reaches the denormals and infinity.
  Value bits = arith::BitcastOp::create(builder, lanes.vectorOf(i32), shifted);
  Value exponent = lanes.apply<arith::SubIOp>(bits, lanes.constant(i32, 0x4B400000));
  Value half = lanes.apply<arith::ShRSIOp>(exponent, lanes.constant(i32, 1));
  for (Value part : {half, lanes.apply<arith::SubIOp>(exponent, half)}) {
    Value power =
        lanes.apply<arith::ShLIOp>(lanes.apply<arith::AddIOp>(part, lanes.constant(i32, 127)), lanes.constant(i32, 23));
    series = lanes.apply<arith::MulFOp>(series, arith::BitcastOp::create(builder, x.getType(), power));
  }
  return lanes.select(vanishes, number(0), series);
}

/// erf in float32, within two units in the last place. The library gathers from a table, which takes longer.
/// An approximate one has that error only beside 1.
Value inlineErf(VectorBuilder& lanes, Value x, bool approximate) {
  /// erf(x) / x in powers of x^2, up to 1.
  constexpr std::array kNearZero{7.88249712e-05, -0.0008018855, 0.00518931194, -0.0268543288,
                                 0.112835975,    -0.376126269,  1.12837917};
  /// 2^x, from -0.5 to 0.5.
  constexpr std::array kPowerOfTwo{0.00132669704, 0.00967545975, 0.0555074262, 0.240221218, 0.693146949, 1.00000007};
  ImplicitLocOpBuilder& builder = lanes.builder();
  Value size = math::AbsFOp::create(builder, x);
  // From here on the result is 1, so the power of two stays a normal number.
  Value limit = float32(lanes, 4.5);
  size = lanes.select(arith::CmpFOp::create(builder, arith::CmpFPredicate::OGT, size, limit), limit, size);
  Value slope = polynomial(lanes, kErfcExponent, size);
  Value rounder = float32(lanes, kRounder);
  Value shifted = math::FmaOp::create(builder, slope, size, rounder);
  Value fraction = math::FmaOp::create(builder, slope, size, lanes.apply<arith::SubFOp>(rounder, shifted));
  Type i32 = builder.getI32Type();
  Value whole = arith::BitcastOp::create(builder, lanes.vectorOf(i32), shifted);
  Value power =
      lanes.apply<arith::ShLIOp>(lanes.apply<arith::AddIOp>(whole, lanes.constant(i32, 127)), lanes.constant(i32, 23));
  Value rest = lanes.apply<arith::MulFOp>(polynomial(lanes, kPowerOfTwo, fraction),
                                          arith::BitcastOp::create(builder, x.getType(), power));
  Value far = math::CopySignOp::create(builder, lanes.apply<arith::SubFOp>(float32(lanes, 1), rest), x);
  if (approximate) return far;
  Value near = lanes.apply<arith::MulFOp>(x, polynomial(lanes, kNearZero, lanes.apply<arith::MulFOp>(x, x)));
  return lanes.select(arith::CmpFOp::create(builder, arith::CmpFPredicate::OLT, size, float32(lanes, 1)), near, far);
}

/// fmod, which glibc has in no vector form. While the quotient's whole part is exact, it is right or one too large, and
/// either way the fused product leaves an exact rest.
Value inlineRemainder(VectorBuilder& lanes, Operation* op, function_ref<Value()> callLibrary) {
  ImplicitLocOpBuilder& builder = lanes.builder();
  auto element = cast<FloatType>(getElementTypeOrSelf(op->getResult(0)));
  auto number = [&](double value) {
    return lanes.spread(arith::ConstantOp::create(builder, builder.getFloatAttr(element, value)));
  };
  auto less = [&](Value a, Value b) -> Value {
    return arith::CmpFOp::create(builder, arith::CmpFPredicate::OLT, a, b);
  };
  Value a = math::AbsFOp::create(builder, op->getOperand(0));
  Value b = math::AbsFOp::create(builder, op->getOperand(1));
  Value quotient = math::TruncOp::create(builder, lanes.apply<arith::DivFOp>(a, b));
  Value rest = math::FmaOp::create(builder, arith::NegFOp::create(builder, quotient), b, a);
  rest = lanes.select(less(rest, number(0)), lanes.apply<arith::AddFOp>(rest, b), rest);
  double limit = std::ldexp(1, static_cast<int>(element.getFPMantissaWidth()) - 1);
  // An infinity or a NaN fails one of these.
  Value isExact = lanes.both(less(quotient, number(limit)), less(rest, b));
  auto choice =
      scf::IfOp::create(builder, rest.getType(), LLVM::vector_reduce_and::create(builder, builder.getI1Type(), isExact),
                        /*withElseRegion=*/true);
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToStart(choice.thenBlock());
  scf::YieldOp::create(builder, math::CopySignOp::create(builder, rest, op->getOperand(0)).getResult());
  builder.setInsertionPointToStart(choice.elseBlock());
  scf::YieldOp::create(builder, callLibrary());
  return choice.getResult(0);
}

/// Passes NaN on, but unlike LLVM's does not order the two zeros, which would double its cost.
Value extreme(VectorBuilder& lanes, Operation* op) {
  auto predicate = isa<arith::MaximumFOp>(op) ? arith::CmpFPredicate::OGT : arith::CmpFPredicate::OLT;
  Value a = op->getOperand(0);
  Value b = op->getOperand(1);
  Value better = lanes.select(arith::CmpFOp::create(lanes.builder(), predicate, b, a), b, a);
  return lanes.select(arith::CmpFOp::create(lanes.builder(), arith::CmpFPredicate::UNO, b, b), b, better);
}

/// x86 would select 16-bit floats by converting each to float32 and back.
Value selectAsIntegers(VectorBuilder& lanes, arith::SelectOp op) {
  ImplicitLocOpBuilder& builder = lanes.builder();
  auto bits = [&](Value value) {
    return arith::BitcastOp::create(builder, lanes.vectorOf(builder.getI16Type()), value);
  };
  Value yes = bits(op.getTrueValue());
  Value chosen = arith::SelectOp::create(builder, op.getCondition(), yes, bits(op.getFalseValue()));
  return arith::BitcastOp::create(builder, op.getType(), chosen);
}

}  // namespace

void lowerMathForGpu(ModuleOp module) {
  rewriteAll(module, [&](VectorBuilder& lanes, Operation* op) {
    std::string name = libraryName(op);
    if (name.empty()) return Value();
    bool approximate = isApproximate(op);
    // libdevice has no fast form of this one.
    if (approximate && name == "exp2f") return callPerLane(lanes, module, "llvm.nvvm.ex2.approx.ftz.f32", op);
    return callPerLane(lanes, module, (approximate ? "__nv_fast_" : "__nv_") + name, op);
  });
}

void lowerMathForCpu(ModuleOp module, int64_t vectorBytes) {
  rewriteAll(module, [&](VectorBuilder& lanes, Operation* op) -> Value {
    if (isa<arith::MaximumFOp, arith::MinimumFOp>(op)) return extreme(lanes, op);
    if (isa<arith::SelectOp>(op) && isa<BFloat16Type, Float16Type>(getElementTypeOrSelf(op->getResult(0)))) {
      return selectAsIntegers(lanes, cast<arith::SelectOp>(op));
    }
    std::string name = libraryName(op);
    if (name.empty() || isa<math::RsqrtOp>(op)) return {};
    if (name == "expf") return inlineExp(lanes, op->getOperand(0));
    if (name == "erff") return inlineErf(lanes, op->getOperand(0), isApproximate(op));
    if (isa<arith::RemFOp>(op) && lanes.count() > 1)
      return inlineRemainder(lanes, op, [&] { return callPerLane(lanes, module, name, op); });
    Value result = callPerRegister(lanes, module, name, op, vectorBytes);
    return result ? result : callPerLane(lanes, module, name, op);
  });
}

}  // namespace bide
