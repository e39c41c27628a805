#include "tracer/cache/to_trace.h"

#include <ATen/ops/_local_scalar_dense_native.h>

namespace bide {

using compiler::Argument;
using compiler::DType;
using compiler::Trace;

namespace {

DType typeOf(c10::ScalarType dtype) { return toCompilerType(dtype).value(); }

compiler::View viewOf(int buffer, const Layout& layout, compiler::Size offset) {
  return {buffer,
          typeOf(layout.dtype),
          {layout.sizes.begin(), layout.sizes.end()},
          {layout.strides.begin(), layout.strides.end()},
          std::move(offset)};
}

Argument constantOf(const c10::IValue& value) {
  if (value.isBool()) return {.kind = Argument::Kind::Bool, .integer = int64_t{value.toBool()}};
  if (value.isInt()) return {.kind = Argument::Kind::Int, .integer = value.toInt()};
  if (value.isDouble()) return {.kind = Argument::Kind::Float, .real = value.toDouble()};
  if (value.isComplexDouble()) {
    c10::complex<double> number = value.toComplexDouble();
    return {.kind = Argument::Kind::Complex, .items = {constantOf(number.real()), constantOf(number.imag())}};
  }
  if (value.isString()) return {.kind = Argument::Kind::String, .text = value.toStringRef()};
  // The only tensor that is not a placeholder is a wrapped bool or complex number.
  if (value.isTensor() && value.toTensor().defined())
    return constantOf(at::native::_local_scalar_dense_cpu(value.toTensor()));
  if (!value.isList()) return {};
  Argument list{.kind = Argument::Kind::List};
  for (const c10::IValue& item : value.toListRef()) list.items.push_back(constantOf(item));
  return list;
}

void addArguments(const EagerOp& op, Trace::Node& node, std::vector<DType>& scalars) {
  for (size_t i = 0; i < op.arguments.size(); ++i) {
    node.arguments.emplace_back(op.handle.schema().arguments()[i].name(), constantOf(op.arguments[i]));
  }
  auto newScalar = [&](Argument::Kind kind, c10::ScalarType dtype) {
    scalars.push_back(c10::isFloatingType(dtype) ? DType::Float64 : DType::Int64);
    return Argument{.kind = kind, .dtype = typeOf(dtype), .integer = std::ssize(scalars) - 1 - node.firstScalar};
  };
  int64_t operands = 0;
  Argument conjugated{.kind = Argument::Kind::List};
  for (const Placeholder& placeholder : op.placeholders) {
    Argument& whole = node.arguments[placeholder.argument].second;
    Argument& argument = placeholder.item == Placeholder::kWhole ? whole : whole.items[placeholder.item];
    if (placeholder.kind == Placeholder::Kind::Operand) {
      if (placeholder.isConjugate) conjugated.items.push_back(constantOf(operands));
      argument = {.kind = Argument::Kind::Tensor, .integer = operands++};
    } else {
      argument = newScalar(
          placeholder.kind == Placeholder::Kind::HostTensor ? Argument::Kind::HostTensor : Argument::Kind::Scalar,
          placeholder.dtype);
    }
  }
  if (!conjugated.items.empty()) node.arguments.emplace_back("conjugated", std::move(conjugated));
  if (op.drawsRandomly) {
    for (const char* name : {"philox_seed", "philox_offset"}) {
      node.arguments.emplace_back(name, newScalar(Argument::Kind::Scalar, c10::kLong));
    }
  }
  if (op.globalState.defaultDtype() != c10::kFloat) {
    node.arguments.emplace_back(
        "default_dtype", Argument{.kind = Argument::Kind::DType, .dtype = typeOf(op.globalState.defaultDtype())});
  }
}

/// Releases of PyTorch differ in whether a number that is too large for `float8_e4m3fn` becomes NaN.
bool saturates(const OpMeta& meta) {
  auto narrows = [](const OpMeta::Operand& operand) {
    return operand.written && operand.layout.dtype == c10::kFloat8_e4m3fn;
  };
  return !c10::Float8_e4m3fn(std::numeric_limits<float>::max()).isnan() && std::ranges::any_of(meta.operands, narrows);
}

bool multipliesInTf32(const OpMeta& meta) {
  const std::string& name = meta.op->name;
  return (name == "mm" || name == "addmm" || name == "bmm") && meta.operands[0].layout.dtype == c10::kFloat &&
         meta.eager->globalState.allowsTf32Matmuls();
}

bool keepsEagerKernel(const OpMeta& meta, const Settings& settings) {
  const OpInfo& op = *meta.op;
  // Generated scatters use atomics, whose order is not fixed.
  if (op.scatters && settings.device == c10::kCUDA && meta.eager->globalState.isDeterministic()) return true;
  return settings.fallbacks.contains(op.baseName) || settings.fallbacks.contains(op.name) ||
         settings.fallbacks.contains(op.name.substr(0, op.name.find('.')));
}

}  // namespace

Trace toTrace(const Graph& graph, const std::vector<bool>& live, const Specialization& specialization,
              const Settings& settings) {
  Trace trace;
  for (const LazyStorage* buffer : graph.buffers) {
    trace.buffers.push_back({.dtype = typeOf(buffer->dtype),
                             .elements = buffer->elements(),
                             .input = buffer->input,
                             .written = buffer->written,
                             .live = live[buffer->index]});
  }
  for (const Graph::Node& recorded : graph.nodes) {
    const OpMeta& meta = recorded.meta();
    Trace::Node& node = trace.nodes.emplace_back(Trace::Node{
        .op = meta.op->name, .firstScalar = recorded.firstScalar, .opaque = keepsEagerKernel(meta, settings)});
    if (SourceLine source = recorded.trieNode->source; source.file != nullptr)
      node.source = {*source.file, source.line};
    addArguments(*meta.eager, node, trace.scalars);
    if (settings.device == c10::kCUDA && meta.op->convolves &&
        !meta.eager->globalState.convolvesOnTensorCores(meta.operands[0].layout.dtype)) {
      node.arguments.emplace_back("no_tensor_cores", Argument{.kind = Argument::Kind::Bool, .integer = 1});
    }
    if (settings.runsGpuKernels() && multipliesInTf32(meta))
      node.arguments.emplace_back("tf32", Argument{.kind = Argument::Kind::Bool, .integer = 1});
    if (saturates(meta)) node.arguments.emplace_back("saturates", Argument{.kind = Argument::Kind::Bool, .integer = 1});
    for (int i = 0; i < std::ssize(meta.operands); ++i) {
      int number = recorded.firstOperand + i;
      node.operands.push_back(
          viewOf(graph.operands[number].buffer, meta.operands[i].layout, specialization.offsets.of(number)));
      if (meta.operands[i].written) node.mutated.push_back(i);
    }
    for (int i = 0; i < std::ssize(meta.results); ++i) {
      node.results.push_back(viewOf(recorded.firstResult + i, meta.results[i].layout, meta.results[i].offset));
    }
  }
  specialization.sizes.applyTo(trace);
  return trace;
}

}  // namespace bide
