#include "passes/passes.h"

using namespace mlir;

namespace bide {
#define GEN_PASS_DEF_FUNCTIONALIZE
#include "passes/passes.h.inc"

namespace {

Type flatType(Type type) {
  auto buffer = dyn_cast<BufferType>(type);
  return buffer ? tensorType(buffer.getSize(), buffer.getElementType()) : type;
}

struct Functionalize : impl::FunctionalizeBase<Functionalize> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (function.isExternal()) return;
    Block& block = function.front();
    contents.clear();
    SmallVector<Operation*> replaced;
    for (Operation& op : llvm::make_early_inc_range(block)) {
      ImplicitLocOpBuilder builder(op.getLoc(), &op);
      if (auto alloc = dyn_cast<AllocOp>(op)) contents[alloc] = UndefOp::create(builder, flatType(alloc.getType()));
      if (auto run = dyn_cast<RunOp>(op); run && failed(rewrite(builder, run))) return signalPassFailure();
      if (isa<AllocOp, ViewOp, RunOp>(op)) replaced.push_back(&op);
    }
    Operation* terminator = block.getTerminator();
    // Setting them one by one would copy the whole array each time.
    SmallVector<DictionaryAttr> attributes;
    Builder builder(&getContext());
    for (OpOperand& result : terminator->getOpOperands()) {
      NamedAttrList list(function.getResultAttrs(result.getOperandNumber()));
      auto argument = dyn_cast<BlockArgument>(result.get());
      if (argument && isa<BufferType>(argument.getType()))
        list.set(kDestinationAttr, builder.getI64IntegerAttr(argument.getArgNumber()));
      attributes.push_back(list.getDictionary(&getContext()));
      result.set(contentsOf(result.get()));
    }
    function.setAllResultAttrs(attributes);
    for (Operation* op : llvm::reverse(replaced)) op->erase();
    for (BlockArgument argument : block.getArguments()) argument.setType(flatType(argument.getType()));
    function.setType(FunctionType::get(&getContext(), block.getArgumentTypes(), terminator->getOperandTypes()));
  }

  Value contentsOf(Value buffer) { return contents.lookup_or(buffer, buffer); }

  LogicalResult rewrite(ImplicitLocOpBuilder& builder, RunOp run) {
    for (Value operand : run->getOperands()) {
      if (isa<ViewType>(operand.getType()) && !operand.getDefiningOp<ViewOp>()) {
        return run.emitOpError("takes a view whose buffer is unknown");
      }
    }
    SmallVector<Value> inputs;
    for (Value input : run.getInputs()) {
      auto view = input.getDefiningOp<ViewOp>();
      inputs.push_back(
          view ? ExtractOp::create(builder, view.getType().getValueType(), contentsOf(view.getBuffer()), view.getType())
               : input);
    }
    SmallVector<ViewOp> written;
    for (Value output : run.getOutputs()) written.push_back(output.getDefiningOp<ViewOp>());
    for (int32_t index : run.getMutated()) written.push_back(run.getInputs()[index].getDefiningOp<ViewOp>());
    auto types = llvm::map_to_vector(written, [](ViewOp view) -> Type { return view.getType().getValueType(); });
    auto aten = AtenOp::create(builder, types, run.getCallee(), inputs, run.getArgs(), run.getMutated(), run.getNode(),
                               run.getOpaque());
    for (auto [view, value] : llvm::zip(written, aten.getOutputs())) {
      Value base = contentsOf(view.getBuffer());
      contents[view.getBuffer()] = InsertOp::create(builder, flatType(base.getType()), value, base, view.getType());
    }
    return success();
  }

  DenseMap<Value, Value> contents;
};

}  // namespace
}  // namespace bide
