#include "codegen/backend/packed_rounding.h"

#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicsNVPTX.h"

using namespace llvm;

namespace bide {
namespace {

bool roundsFloat(const Value* value) {
  const auto* rounding = dyn_cast<FPTruncInst>(value);
  return rounding != nullptr && rounding->getSrcTy()->getScalarType()->isFloatTy() &&
         rounding->getDestTy()->getScalarSizeInBits() == 16;
}

unsigned lanesOf(Type* type) { return type->isVectorTy() ? cast<FixedVectorType>(type)->getNumElements() : 1; }

Value* laneOf(IRBuilder<>& builder, Value* value, unsigned lane) {
  return value->getType()->isVectorTy() ? builder.CreateExtractElement(value, lane) : value;
}

Value* assemble(IRBuilder<>& builder, Type* type, function_ref<Value*(unsigned)> element) {
  if (!type->isVectorTy()) return element(0);
  Value* vector = PoisonValue::get(type);
  for (unsigned lane = 0; lane < lanesOf(type); ++lane)
    vector = builder.CreateInsertElement(vector, element(lane), lane);
  return vector;
}

Value* roundPair(IRBuilder<>& builder, Type* narrow, Value* high, Value* low) {
  return builder.CreateIntrinsic(narrow->isBFloatTy() ? Intrinsic::nvvm_ff2bf16x2_rn : Intrinsic::nvvm_ff2f16x2_rn,
                                 {high, low});
}

/// Whether a bfloat16 was just rounded, or is a choice that includes such a number.
bool wasFloat(const Value* value, int depth = 0) {
  constexpr int kMaxChoices = 3;
  if (const auto* choice = dyn_cast<SelectInst>(value))
    return depth < kMaxChoices &&
           (wasFloat(choice->getTrueValue(), depth + 1) || wasFloat(choice->getFalseValue(), depth + 1));
  return roundsFloat(value);
}

/// A pair whose low half is zero is the float32 of its high half.
Value* widen(IRBuilder<>& builder, Value* value, Type* wide) {
  if (auto* choice = dyn_cast<SelectInst>(value); choice != nullptr && wasFloat(value)) {
    Value* yes = widen(builder, choice->getTrueValue(), wide);
    return builder.CreateSelect(choice->getCondition(), yes, widen(builder, choice->getFalseValue(), wide));
  }
  if (!roundsFloat(value)) return builder.CreateFPExt(value, wide);
  return assemble(builder, wide, [&](unsigned lane) {
    Value* exact = laneOf(builder, cast<Instruction>(value)->getOperand(0), lane);
    Value* pair = roundPair(builder, builder.getBFloatTy(), exact, ConstantFP::getZero(exact->getType()));
    return builder.CreateBitCast(pair, exact->getType());
  });
}

Value* narrow(IRBuilder<>& builder, Value* value, Type* type) {
  Value* pair = nullptr;
  return assemble(builder, type, [&](unsigned lane) {
    if (lane % 2 == 0) {
      Value* high = laneOf(builder, value, std::min(lane + 1, lanesOf(type) - 1));
      pair = roundPair(builder, type->getScalarType(), high, laneOf(builder, value, lane));
    }
    return builder.CreateExtractElement(pair, lane % 2);
  });
}

}  // namespace

void roundInPairs(Module& module) {
  for (Function& function : module) {
    auto replaceEach = [&](function_ref<Value*(IRBuilder<>&, Instruction&)> rewrite) {
      for (Instruction& instruction : make_early_inc_range(instructions(function))) {
        IRBuilder<> builder(&instruction);
        if (Value* replacement = rewrite(builder, instruction)) {
          instruction.replaceAllUsesWith(replacement);
          instruction.eraseFromParent();
        }
      }
    };
    replaceEach([](IRBuilder<>& builder, Instruction& op) {
      bool widens = isa<FPExtInst>(op) && op.getType()->getScalarType()->isFloatTy() &&
                    op.getOperand(0)->getType()->getScalarType()->isBFloatTy() && wasFloat(op.getOperand(0));
      return widens ? widen(builder, op.getOperand(0), op.getType()) : nullptr;
    });
    replaceEach([](IRBuilder<>& builder, Instruction& op) {
      return roundsFloat(&op) ? narrow(builder, op.getOperand(0), op.getType()) : nullptr;
    });
  }
}

}  // namespace bide
