#include "codegen/import/import_trace.h"

#include "codegen/import/type_conversion.h"

using namespace mlir;

namespace bide {

using compiler::Argument;
using compiler::Trace;

namespace {

class Importer {
 public:
  Importer(const Trace& trace, func::FuncOp function)
      : trace_(trace),
        function_(function),
        builder_(function.getLoc(), function.getContext()),
        buffers_(trace.buffers.size()) {}

  void run() {
    Block* block = function_.addEntryBlock();
    builder_.setInsertionPointToEnd(block);
    SmallVector<DictionaryAttr> attrs;
    DictionaryAttr dropped = builder_.getDictionaryAttr(builder_.getNamedAttr(kDroppedAttr, builder_.getUnitAttr()));
    for (auto [buffer, value] : llvm::zip(trace_.buffers, buffers_)) {
      if (!buffer.input) continue;
      value = block->addArgument(typeOf(buffer), builder_.getUnknownLoc());
      attrs.push_back(buffer.live ? builder_.getDictionaryAttr({}) : dropped);
    }
    for (compiler::DType dtype : trace_.scalars) {
      scalars_.push_back(block->addArgument(toType(builder_.getContext(), dtype), builder_.getUnknownLoc()));
      attrs.push_back(builder_.getDictionaryAttr({}));
    }
    for (auto [number, node] : llvm::enumerate(trace_.nodes)) addNode(node, number);
    SmallVector<Value> results;
    for (auto [buffer, value] : llvm::zip(trace_.buffers, buffers_)) {
      if (buffer.written && buffer.live) results.push_back(value);
    }
    func::ReturnOp::create(builder_, builder_.getUnknownLoc(), results);
    function_.setType(builder_.getFunctionType(block->getArgumentTypes(), ValueRange(results).getTypes()));
    function_.setAllArgAttrs(attrs);
  }

 private:
  BufferType typeOf(const Trace::Buffer& buffer) {
    return BufferType::get(builder_.getContext(), signless(toType(builder_.getContext(), buffer.dtype)),
                           toExpr(buffer.elements));
  }

  Value addView(const compiler::View& view) {
    Value& buffer = buffers_[view.buffer];
    if (!buffer) buffer = AllocOp::create(builder_, typeOf(trace_.buffers[view.buffer]));
    auto type = ViewType::get(builder_.getContext(), toType(builder_.getContext(), view.dtype),
                              llvm::map_to_vector(view.sizes, toExpr), llvm::map_to_vector(view.strides, toExpr),
                              toExpr(view.offset));
    return ViewOp::create(builder_, type, buffer);
  }

  Attribute toAttr(const Argument& argument, const Trace::Node& node, SmallVector<Value>& inputs) {
    MLIRContext* context = builder_.getContext();
    switch (argument.kind) {
      case Argument::Kind::None: return builder_.getUnitAttr();
      case Argument::Kind::Bool: return builder_.getBoolAttr(argument.integer != 0);
      case Argument::Kind::Int: return builder_.getI64IntegerAttr(argument.integer);
      case Argument::Kind::Float: return builder_.getF64FloatAttr(argument.real);
      case Argument::Kind::Complex:
        return builder_.getDenseF64ArrayAttr({argument.items[0].real, argument.items[1].real});
      case Argument::Kind::String: return builder_.getStringAttr(argument.text);
      case Argument::Kind::DType: return TypeAttr::get(toType(context, argument.dtype));
      case Argument::Kind::Tensor: return OperandAttr::get(context, argument.integer, Type());
      case Argument::Kind::List:
        return builder_.getArrayAttr(
            llvm::map_to_vector(argument.items, [&](const Argument& item) { return toAttr(item, node, inputs); }));
      case Argument::Kind::Scalar:
      case Argument::Kind::HostTensor: break;
    }
    inputs.push_back(scalars_[node.firstScalar + argument.integer]);
    bool typed = argument.kind == Argument::Kind::HostTensor;
    return OperandAttr::get(context, inputs.size() - 1, typed ? toType(context, argument.dtype) : Type());
  }

  void addNode(const Trace::Node& node, size_t number) {
    Location line = builder_.getUnknownLoc();
    if (!node.source.file.empty())
      line = FileLineColLoc::get(builder_.getContext(), node.source.file, node.source.line, 0);
    builder_.setLoc(line);
    SmallVector<Value> inputs;
    SmallVector<Value> outputs;
    for (const compiler::View& view : node.operands) inputs.push_back(addView(view));
    for (const compiler::View& view : node.results) outputs.push_back(addView(view));
    NamedAttrList args;
    for (const auto& [name, argument] : node.arguments) args.append(name, toAttr(argument, node, inputs));
    RunOp::create(builder_, node.op, inputs, outputs, args.getDictionary(builder_.getContext()), node.mutated, number,
                  node.opaque);
  }

  const Trace& trace_;
  func::FuncOp function_;
  ImplicitLocOpBuilder builder_;
  SmallVector<Value> buffers_;
  SmallVector<Value> scalars_;
};

}  // namespace

OwningOpRef<ModuleOp> importTrace(MLIRContext& context, const Trace& trace) {
  context.loadDialect<BideDialect>();
  OpBuilder builder(&context);
  OwningOpRef<ModuleOp> module = ModuleOp::create(builder.getUnknownLoc());
  builder.setInsertionPointToEnd(module->getBody());
  Importer(trace, func::FuncOp::create(builder, builder.getUnknownLoc(), "graph", builder.getFunctionType({}, {})))
      .run();
  return module;
}

}  // namespace bide
