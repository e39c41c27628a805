#include "codegen/inspect/plan_report.h"

#include "codegen/backend/llvm_backend.h"
#include "codegen/import/origins.h"
#include "codegen/import/type_conversion.h"
#include "codegen/inspect/saved_graph.h"
#include "codegen/lowering/lower.h"
#include "codegen/pipeline.h"
#include "codegen/plan/build_plan.h"
#include "codegen/plan/kernel_set.h"

using namespace mlir;
namespace json = llvm::json;

namespace bide {
namespace {

using compiler::Plan;
using compiler::Target;
using compiler::Trace;

std::string describeView(Type type) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  stream << cast<ViewType>(type).getDtype() << '[';
  llvm::interleaveComma(cast<ViewType>(type).getSizes(), stream, [&](const Expr& size) { stream << size.estimate(); });
  return text + "]";
}

json::Array describeOps(func::FuncOp function) {
  json::Array ops;
  DenseMap<Value, int64_t> lastWriter;
  auto bufferOf = [](Value view) {
    return view.getDefiningOp<ViewOp>() ? view.getDefiningOp()->getOperand(0) : Value();
  };
  for (RunOp op : function.getOps<RunOp>()) {
    auto node = static_cast<int64_t>(op.getNode());
    llvm::SetVector<int64_t> inputs;
    for (Value input : op.getInputs()) {
      if (auto writer = lastWriter.find(bufferOf(input)); writer != lastWriter.end()) inputs.insert(writer->second);
    }
    SmallVector<Value> written(op.getOutputs());
    for (int32_t input : op.getMutated()) written.push_back(op.getInputs()[input]);
    json::Array results;
    for (Value view : written) {
      if (Value buffer = bufferOf(view)) lastWriter[buffer] = node;
      results.push_back(describeView(view.getType()));
    }
    auto line = op.getLoc()->findInstanceOf<FileLineColLoc>();
    ops.push_back(json::Object{{"node", node},
                               {"op", jsonText(op.getCallee())},
                               {"file", line ? jsonText(line.getFilename().getValue()) : nullptr},
                               {"line", line ? line.getLine() : 0},
                               {"inputs", json::Array(inputs)},
                               {"results", std::move(results)}});
  }
  return ops;
}

/// All that planning needs of the trace that a saved graph came from.
Trace buffersOf(func::FuncOp function) {
  Trace trace;
  for (BlockArgument argument : function.getArguments()) {
    if (argument.getType().isIntOrFloat()) continue;
    trace.buffers.push_back({.dtype = compiler::DType::UInt8,
                             .elements = bytesOf(argument),
                             .input = true,
                             .live = !function.getArgAttr(argument.getArgNumber(), kDroppedAttr)});
  }
  trace.buffers.insert(trace.buffers.end(), function.getNumResults(), {.written = true, .live = true});
  return trace;
}

struct Work {
  int64_t bytes = 0;
  /// Unknown for most eager kernels.
  std::optional<int64_t> flops;
};

/// A buffer counts once, and for no more than the kernel can touch of it.
Work workOf(KernelOp kernel) {
  int64_t elements = product(kernel.getSpace()).estimate();
  Work work{.flops = 0};
  for (BlockArgument argument : kernel.getBody()->getArguments()) {
    auto buffer = dyn_cast<BufferType>(argument.getType());
    if (!buffer) continue;
    int64_t accesses = elements * static_cast<int64_t>(argument.getNumUses());
    if (llvm::any_of(argument.getUsers(), llvm::IsaPred<ContractOp, ProjectOp>)) accesses = INT64_MAX;
    work.bytes += std::min(accesses, buffer.getSize().estimate()) * bytesPerElement(buffer.getElementType());
  }
  for (Operation& op : *kernel.getBody()) {
    if (auto contraction = dyn_cast<ContractOp>(op)) *work.flops += 2 * elements * contraction.getLhsLayout().size(2);
    if (auto projection = dyn_cast<ProjectOp>(op)) *work.flops += 2 * elements * projection.getRhsLayout().size(2);
    bool computes = isa<RowReduceOp, ColumnReduceOp>(op) ||
                    (op.hasTrait<OpTrait::Elementwise>() && !isa<CastOpInterface, arith::SelectOp>(op));
    if (computes && op.getNumOperands() > 0 && isa<FloatType>(op.getOperand(0).getType()))
      *work.flops += elements * (isa<math::FmaOp>(op) ? 2 : 1);
  }
  return work;
}

Work workOf(CallOp call) {
  Work work;
  auto layouts = llvm::map_to_vector(call.getLayouts().getAsValueRange<TypeAttr>(), llvm::CastTo<ViewType>);
  for (ViewType layout : layouts)
    work.bytes += product(layout.getSizes()).estimate() * bytesPerElement(layout.getDtype());
  bool isMatmul = llvm::is_contained({"mm", "addmm", "bmm", "baddbmm"}, call.getCallee());
  if (isMatmul && layouts.size() >= 3 && !layouts.end()[-3].getSizes().empty())
    work.flops = 2 * (product(layouts.back().getSizes()) * layouts.end()[-3].getSizes().back()).estimate();
  return work;
}

json::Object describeStep(const DraftStep& step) {
  Work total;
  Origins origins;
  for (Operation* op : step.ops) {
    Work work = isa<KernelOp>(op) ? workOf(cast<KernelOp>(op))
                : isa<CallOp>(op) ? workOf(cast<CallOp>(op))
                                  : Work{.bytes = 2 * bytesOf(op->getResult(0))};
    total.bytes += work.bytes;
    if (work.flops) total.flops = total.flops.value_or(0) + *work.flops;
    origins.merge(originsOf(op));
  }
  auto call = dyn_cast<CallOp>(step.ops[0]);
  StringRef kind = call ? "call" : "copy";
  return json::Object{{"kind", !step.kernels.empty() ? "kernel" : kind},
                      {"name", jsonText(!step.kernels.empty() ? step.name : (call ? call.getCallee() : kind))},
                      {"ops", json::Array(llvm::make_first_range(origins))},
                      {"bytes", total.bytes},
                      {"flops", total.flops}};
}

/// Adds to each step what it waits for and what is allocated while it runs, and returns each allocation's life.
json::Array describeMemory(const Plan& plan, ArrayRef<DraftStep> drafts, size_t inputs, json::Array& steps) {
  json::Array allocations;
  DenseMap<int, size_t> allocationOf;
  DenseMap<int, size_t> lastWriter;
  int64_t held = 0;
  auto bytesIn = [&](int slot) { return toExpr(plan.slotBytes[slot]).estimate(); };
  for (auto [number, step, draft] : llvm::enumerate(plan.steps, drafts)) {
    llvm::SetVector<size_t> awaited;
    for (int slot : draft.reads) {
      if (auto writer = lastWriter.find(slot); writer != lastWriter.end()) awaited.insert(writer->second);
    }
    for (int slot : step.writes) {
      lastWriter[slot] = number;
      if (std::cmp_less(slot, inputs) || !allocationOf.try_emplace(slot, allocations.size()).second) continue;
      allocations.push_back(json::Object{{"bytes", bytesIn(slot)}, {"first_step", number}, {"last_step", nullptr}});
      held += bytesIn(slot);
    }
    (*steps[number].getAsObject())["inputs"] = json::Array(awaited);
    (*steps[number].getAsObject())["held_bytes"] = held;
    for (int slot : step.release) {
      if (!allocationOf.contains(slot)) continue;
      (*allocations[allocationOf[slot]].getAsObject())["last_step"] = number;
      held -= bytesIn(slot);
    }
  }
  return allocations;
}

json::Object describeCode(ArrayRef<KernelOp> ops, const std::string& name, int batch, const Target& target) {
  auto bodies = llvm::map_range(ops, [](KernelOp op) {
    // The first line names values of the graph, which a kernel printed alone does not know.
    std::string ir = toText(op);
    size_t start = ir.find("bide.kernel");
    return ir.substr(start, ir.find("](") + 1 - start) + " {" + ir.substr(ir.find('\n'));
  });
  json::Object code{{"ir", llvm::join(llvm::to_vector(bodies), "\n")}};
  loadKernelDialects(*ops[0]->getContext());
  OwningOpRef<ModuleOp> module = ModuleOp::create(ops[0]->getLoc());
  compiler::Kernel kernel{.name = name, .batch = batch};
  emitKernel(ops, target, *module, kernel);
  lowerKernels(*module, target);
  code["code"] = runBackend(*module, target, target.isGpu() ? BackendOutput::Code : BackendOutput::LlvmText);
  return code;
}

}  // namespace

json::Object reportPlan(Compilation& compilation, ModuleOp trace, const Target& target, bool withCode) {
  func::FuncOp function = *llvm::find_if_not(trace.getOps<func::FuncOp>(), std::mem_fn(&func::FuncOp::isExternal));
  auto ending = trace->getAttrOfType<StringAttr>(kEndingAttr);
  json::Object report{{"ending", jsonText(ending ? ending.getValue() : "")}, {"ops", describeOps(function)}};

  json::Array refusals;
  ScopedDiagnosticHandler remarks(&compilation.context, [&](Diagnostic& remark) {
    if (remark.getSeverity() != DiagnosticSeverity::Remark) return failure();
    json::Array nodes;
    for (Location location : {remark.getNotes().begin()->getLocation(), remark.getLocation()}) {
      for (auto [node, name] : originsAt(location)) nodes.push_back(node);
    }
    refusals.push_back(json::Object{{"reason", remark.str()}, {"ops", std::move(nodes)}});
    return success();
  });
  markOrigins(trace);
  compilation.run(trace, [&](OpPassManager& passes) {
    addFunctionalPasses(passes, target);
    addFusionPasses(passes, target, /*explain=*/true);
  });

  Trace buffers = buffersOf(function);
  std::vector<DraftStep> drafts;
  json::Object kernels;
  auto addKernel = [&](ArrayRef<KernelOp> ops, const std::string& name, int batch) {
    if (withCode && kernels.get(name) == nullptr) kernels[name] = describeCode(ops, name, batch, target);
    return std::shared_ptr<const compiler::Kernel>();
  };
  Plan plan = buildPlan(function, buffers, target, addKernel, &drafts);
  json::Array steps;
  for (const DraftStep& draft : drafts) steps.push_back(describeStep(draft));
  report["allocations"] = describeMemory(plan, drafts, buffers.buffers.size(), steps);
  report["steps"] = std::move(steps);
  report["refusals"] = std::move(refusals);
  report["kernels"] = std::move(kernels);
  return report;
}

}  // namespace bide
