#include "passes/decompose/reinterpret.h"

#include "passes/decompose/tensor.h"

using namespace mlir;

namespace bide::decompose {
namespace {

Type bitsOf(Type dtype) { return IntegerType::get(dtype.getContext(), dtype.getIntOrFloatBitWidth()); }

ViewType withDtype(ViewType view, Type dtype) {
  return ViewType::get(view.getContext(), dtype, view.getSizes(), view.getStrides(), view.getOffset());
}

Tensor extract(ImplicitLocOpBuilder& builder, Value flat, ViewType view) {
  return {builder, ExtractOp::create(builder, view.getValueType(), flat, view), view.getDtype()};
}

/// Part number `part` of each element, counted from the lowest bits.
Tensor partOf(const Tensor& whole, const Tensor& part, Type dtype) {
  Tensor bits = whole.bitcast(bitsOf(whole.dtype()));
  Tensor distance = part.to(bits.dtype()) * dtype.getIntOrFloatBitWidth();
  return apply<arith::ShRUIOp>(bits, distance).to(bitsOf(dtype)).bitcast(dtype);
}

Tensor readNarrower(ImplicitLocOpBuilder& builder, Value flat, ViewType view) {
  Type element = getElementTypeOrSelf(flat);
  int64_t parts = bytesPerElement(element) / bytesPerElement(view.getDtype());
  Ranges ranges(view.getSizes());
  Tensor all = extract(builder, flat, ViewType::get(view.getContext(), element, Exprs{numelOf(flat)}, Exprs{1}, 0));
  return partOf(all.reindex(view.getSizes(), ranges.div(view.getAddress(), parts)),
                Tensor::index(builder, view.getSizes(), ranges.mod(view.getAddress(), parts)), view.getDtype());
}

Tensor readWider(ImplicitLocOpBuilder& builder, Value flat, ViewType view) {
  Type element = getElementTypeOrSelf(flat);
  unsigned width = element.getIntOrFloatBitWidth();
  Tensor parts = extract(builder, flat, view.splitInto(element)).bitcast(builder.getIntegerType(width, false));
  Tensor bits = Tensor(builder, {}, bitsOf(view.getDtype())).constant(0);
  Exprs index = identityIndex(parts.rank());
  for (int64_t part = 0; part < parts.size(-1).constantPart(); ++part) {
    index.back() = part;
    bits = bits | apply<arith::ShLIOp>(parts.reindex(view.getSizes(), index).to(bits.dtype()),
                                       bits.constant(static_cast<double>(part * width)));
  }
  return bits.bitcast(view.getDtype());
}

}  // namespace

LogicalResult reinterpret(ExtractOp read) {
  ViewType view = read.getLayout();
  Value flat = read.getSource();
  Type element = getElementTypeOrSelf(flat);
  if (signless(view.getDtype()) == element) return success();
  if (failed(read.verify())) return failure();
  ImplicitLocOpBuilder builder(read.getLoc(), read);
  int64_t excess = bytesPerElement(view.getDtype()) - bytesPerElement(element);
  Tensor value = excess == 0  ? extract(builder, flat, withDtype(view, element)).bitcast(view.getDtype())
                 : excess < 0 ? readNarrower(builder, flat, view)
                              : readWider(builder, flat, view);
  read.replaceAllUsesWith(value.value());
  read.erase();
  return success();
}

LogicalResult reinterpret(InsertOp write) {
  ViewType view = write.getLayout();
  Type element = getElementTypeOrSelf(write.getType());
  if (signless(view.getDtype()) == element) return success();
  if (failed(write.verify())) return failure();
  ImplicitLocOpBuilder builder(write.getLoc(), write);
  Tensor value(builder, write.getValue(), view.getDtype());
  if (bytesPerElement(view.getDtype()) == bytesPerElement(element)) {
    view = withDtype(view, element);
    value = value.bitcast(element);
  } else {
    view = view.splitInto(element);
    value = value.reindex(view.getSizes(), identityIndex(value.rank()));
    value = partOf(value, value.positions(-1), element);
  }
  write.getValueMutable().assign(value.value());
  write.setLayout(view);
  return success();
}

}  // namespace bide::decompose
