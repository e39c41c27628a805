#include "codegen/plan/build_plan.h"

#include "codegen/emitters/kernel_analysis.h"
#include "codegen/import/origins.h"
#include "codegen/import/type_conversion.h"
#include "codegen/plan/kernel_set.h"
#include "passes/memory_flow.h"

using namespace mlir;

namespace bide {

using compiler::Plan;
using compiler::Trace;
using Word = Plan::Word;

namespace {

class PlanBuilder {
 public:
  PlanBuilder(func::FuncOp function, const Trace& trace, const compiler::Target& target)
      : function_(function), trace_(trace), target_(target) {
    auto* argument = function.args_begin();
    for (auto [slot, buffer] : llvm::enumerate(trace.buffers)) {
      plan_.slotBytes.push_back(
          toSize(toExpr(buffer.elements) * bytesPerElement(toType(function.getContext(), buffer.dtype))));
      if (buffer.input) slots_[*argument++] = static_cast<int>(slot);
    }
    firstScalar_ = static_cast<int>(slots_.size());
  }

  Plan build(AddKernel addKernel, std::vector<DraftStep>* drafts) {
    for (Operation& op : function_.front().without_terminator()) add(&op);
    auto result = function_.front().getTerminator()->operand_begin();
    for (const Trace::Buffer& buffer : trace_.buffers)
      plan_.results.push_back(buffer.written && buffer.live ? slots_.at(*result++) : -1);

    if (target_.isGpu()) drafts_ = batchLaunches(std::move(drafts_), target_);
    for (DraftStep& draft : drafts_) {
      if (auto* launch = std::get_if<Plan::Launch>(&draft.action)) {
        if (draft.capacity != 1) draft.name += "_x" + std::to_string(draft.capacity);
        if (draft.kernels.size() > 1) draft.name = joinedName(draft.kernels, target_);
        launch->kernel = addKernel(draft.kernels, draft.name, draft.capacity);
      }
      plan_.steps.push_back({.action = std::move(draft.action),
                             .writes = {draft.writes.begin(), draft.writes.end()},
                             .lastNode = lastNodeOf(draft)});
    }
    if (drafts != nullptr) *drafts = std::move(drafts_);
    compiler::planLifetimes(trace_, plan_);
    return std::move(plan_);
  }

 private:
  int lastNodeOf(const DraftStep& draft) const {
    int64_t last = 0;
    for (Operation* op : draft.ops) {
      Origins origins = originsOf(op);
      last = std::max(last, origins.empty() ? std::ssize(trace_.nodes) - 1 : origins.rbegin()->first);
    }
    return static_cast<int>(last);
  }

  int newSlot(Value flat) {
    plan_.slotBytes.push_back(toSize(numelOf(flat) * bytesPerElement(flat.getType())));
    return static_cast<int>(plan_.slotBytes.size() - 1);
  }

  int placeResult(OpResult result) {
    int64_t destination = -1;
    if (auto copy = result.getDefiningOp<CopyOp>())
      destination = static_cast<int64_t>(copy.getDestination().value_or(-1));
    if (auto kernel = result.getDefiningOp<KernelOp>(); kernel && kernel.getDestinations())
      destination = kernel.getDestinationsAttr()[result.getResultNumber()];
    if (destination >= 0) return slots_.at(function_.getArgument(destination));
    OpOperand* tied = tiedOperand(result);
    return tied != nullptr ? slots_.at(tied->get()) : newSlot(result);
  }

  void add(Operation* op) {
    if (!op->hasTrait<InMemory>()) return;
    DraftStep draft{.action = Plan::Launch(), .ops = {op}};
    for (Value operand : op->getOperands()) {
      if (isInMemory(operand)) draft.reads.push_back(slots_.at(operand));
    }
    for (OpResult result : op->getResults()) {
      draft.writes.push_back(placeResult(result));
      slots_[result] = draft.writes.back();
    }
    if (isa<UndefOp>(op)) return;
    if (isa<CopyOp>(op)) draft.action = Plan::Copy{.from = draft.reads[0], .to = draft.writes[0]};
    if (auto call = dyn_cast<CallOp>(op)) draft.action = describeCall(call);
    if (auto kernel = dyn_cast<KernelOp>(op)) {
      draft.action = describeLaunch(kernel);
      draft.kernels = {kernel};
      draft.name = kernelName(kernel, target_);
    }
    drafts_.push_back(std::move(draft));
  }

  Plan::Call describeCall(CallOp op) const {
    Plan::Call call{.node = static_cast<int>(op.getNode())};
    for (auto [layout, flat] : llvm::zip(op.getLayouts().getAsValueRange<TypeAttr>(), op.getViewed())) {
      (flat.getDefiningOp() == op ? call.results : call.operands)
          .push_back(toView(cast<ViewType>(layout), slots_.at(flat)));
    }
    return call;
  }

  Word describeNumber(Value number) {
    if (auto argument = dyn_cast<BlockArgument>(number)) {
      return {.kind = Word::Kind::Scalar, .index = static_cast<int>(argument.getArgNumber()) - firstScalar_};
    }
    // Kernels have their own constants, so this is the node of an index check.
    auto node = static_cast<int>(cast<IntegerAttr>(number.getDefiningOp<arith::ConstantOp>().getValue()).getInt());
    auto [check, isNew] = checks_.try_emplace(node, static_cast<int>(plan_.checks.size()));
    if (isNew) plan_.checks.push_back(node);
    return {.kind = Word::Kind::ErrorCode, .index = check->second};
  }

  Plan::Launch describeLaunch(KernelOp kernel) {
    SmallVector<int64_t> offsets = normalizeKernel(kernel);
    Plan::Launch launch;
    for (auto [value, offset] :
         llvm::zip(llvm::concat<Value>(ValueRange(kernel.getInputs()), ValueRange(kernel.getOutputs())), offsets)) {
      launch.words.push_back(isInMemory(value)
                                 ? Word{.kind = Word::Kind::Slot, .index = slots_.at(value), .value = offset}
                                 : describeNumber(value));
    }
    KernelAnalysis analysis(kernel);
    for (int symbol : analysis.symbols) launch.words.push_back({.kind = Word::Kind::Symbol, .index = symbol});
    if (analysis.hasChecks) launch.words.push_back({.kind = Word::Kind::ErrorFlags});
    return launch;
  }

  func::FuncOp function_;
  const Trace& trace_;
  const compiler::Target& target_;
  Plan plan_;
  DenseMap<Value, int> slots_;
  DenseMap<int, int> checks_;
  int firstScalar_;
  std::vector<DraftStep> drafts_;
};

}  // namespace

Plan buildPlan(func::FuncOp function, const Trace& trace, const compiler::Target& target, AddKernel addKernel,
               std::vector<DraftStep>* drafts) {
  return PlanBuilder(function, trace, target).build(addKernel, drafts);
}

void compiler::planLifetimes(const Trace& trace, Plan& plan) {
  std::vector<Plan::Step*> lastUse(plan.slotBytes.size());
  auto isInput = [&](size_t slot) { return slot < trace.buffers.size() && trace.buffers[slot].input; };
  for (Plan::Step& step : plan.steps) {
    step.forEachSlot([&](int slot) {
      if (std::exchange(lastUse[slot], &step) == nullptr && !isInput(slot)) step.allocate.push_back(slot);
    });
    if (auto* call = std::get_if<Plan::Call>(&step.action)) {
      for (const View& view : call->results) lastUse[view.buffer] = &step;
    }
  }
  for (int slot : plan.results) {
    if (slot >= 0) lastUse[slot] = nullptr;
  }
  for (auto [slot, step] : llvm::enumerate(lastUse)) {
    if (step != nullptr && !(isInput(slot) && trace.buffers[slot].live))
      step->release.push_back(static_cast<int>(slot));
  }
}

}  // namespace bide
