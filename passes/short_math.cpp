#include "passes/short_math.h"

#include <numbers>

#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace bide {
namespace {

Value number(ImplicitLocOpBuilder& builder, double value) {
  return arith::ConstantOp::create(builder, builder.getF32FloatAttr(static_cast<float>(value)));
}

/// One instruction on a GPU, which gives 0 for what would be denormal.
Value exp2(ImplicitLocOpBuilder& builder, Value x) {
  return math::Exp2Op::create(builder, x, arith::FastMathFlags::afn);
}

/// As a square, so that denormal results survive.
Value shortExp(ImplicitLocOpBuilder& builder, Value x) {
  Value root = exp2(builder, arith::MulFOp::create(builder, x, number(builder, std::numbers::log2e / 2)));
  return arith::MulFOp::create(builder, root, root);
}

/// Its error is small beside 1, but not beside a small result.
Value shortErf(ImplicitLocOpBuilder& builder, Value x) {
  Value size = math::AbsFOp::create(builder, x);
  Value exponent = number(builder, kErfcExponent[0]);
  for (double coefficient : llvm::drop_begin(kErfcExponent))
    exponent = math::FmaOp::create(builder, exponent, size, number(builder, coefficient));
  Value rest = exp2(builder, arith::MulFOp::create(builder, exponent, size));
  return math::CopySignOp::create(builder, arith::SubFOp::create(builder, number(builder, 1), rest), x);
}

bool addsOne(Operation* op) {
  return isa<arith::AddFOp>(op) &&
         llvm::any_of(op->getOperands(), [](Value term) { return matchPattern(term, m_OneFloat()); });
}

bool isLogistic(arith::DivFOp division) {
  Operation* divisor = division.getRhs().getDefiningOp();
  return divisor != nullptr && addsOne(divisor) &&
         llvm::any_of(divisor->getOperands(), [](Value term) { return term.getDefiningOp<math::ExpOp>(); });
}

}  // namespace

void shortenMath(Block& body) {
  for (Operation& op : llvm::make_early_inc_range(llvm::reverse(body))) {
    if (op.getNumResults() != 1 || !op.getResult(0).getType().isF32()) continue;
    ImplicitLocOpBuilder builder(op.getLoc(), &op);
    Value shorter;
    if (isa<math::ExpOp>(op)) shorter = shortExp(builder, op.getOperand(0));
    if (isa<math::ErfOp>(op) && llvm::all_of(op.getUsers(), addsOne)) shorter = shortErf(builder, op.getOperand(0));
    if (auto division = dyn_cast<arith::DivFOp>(op); division && isLogistic(division))
      division.setFastmath(arith::FastMathFlags::afn);
    if (!shorter) continue;
    op.getResult(0).replaceAllUsesWith(shorter);
    op.erase();
  }
}

}  // namespace bide
