#include "passes/held_memory.h"

#include <numeric>

#include "passes/memory_flow.h"

using namespace mlir;

namespace bide {

HeldMemory::HeldMemory(func::FuncOp function)
    : steps(llvm::to_vector(llvm::make_pointer_range(function.front()))), destinations_(findDestinations(function)) {
  auto count = static_cast<int64_t>(steps.size());
  for (BlockArgument argument : function.getArguments()) ends_[argument] = 0;
  for (int64_t step = 0; step < count; ++step) {
    steps_[steps[step]] = step;
    for (Value operand : steps[step]->getOperands()) ends_[operand] = step;
    for (Value result : steps[step]->getResults()) {
      ends_[result] = step;
      OpOperand* tied = tiedOperand(result);
      if (Value old = tied != nullptr ? tied->get() : Value(destinations_.lookup(result)))
        overwrittenAt_.try_emplace(old, step);
    }
  }

  SmallVector<int64_t> changes(count + 1);
  auto hold = [&](Value value, int64_t first) {
    if (!isInMemory(value)) return;
    changes[first] += bytesOf(value);
    changes[ends_[value] + 1] -= bytesOf(value);
  };
  for (BlockArgument argument : function.getArguments()) {
    if (!function.getArgAttr(argument.getArgNumber(), kDroppedAttr)) ends_[argument] = count - 1;
    hold(argument, 0);
  }
  for (int64_t step = 0; step < count; ++step) {
    for (Value result : steps[step]->getResults()) {
      if (!destinations_.contains(result)) hold(result, tiedOperand(result) != nullptr ? step + 1 : step);
    }
  }
  std::partial_sum(changes.begin(), changes.end() - 1, std::back_inserter(bytes));
}

bool HeldMemory::isTemporary(Value value) const {
  return steps_.contains(value.getDefiningOp()) && isInMemory(value) && !hasDestination(value) &&
         endOf(value) + 1 < std::ssize(steps);
}

}  // namespace bide
