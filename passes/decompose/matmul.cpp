// Matrix products stay library calls. On CUDA, large ones are padded so that rows start on 16 bytes,
// which the fast tensor-core kernels need. The padding fuses into the ops on either side.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

constexpr int64_t kAlignment = 8;
constexpr int64_t kSmallestPadded = 256;

Results paddedMatmul(const Call& call) {
  ImplicitLocOpBuilder& builder = call.builder();
  if (!call.options().cuda || bytesPerElement(call.dtype()) != 2 || !call.op().getMutated().empty()) return {};
  Exprs sizes{call.sizes()[0], call["self"].size(1), call.sizes()[1]};
  if (llvm::any_of(sizes,
                   [](const Expr& size) { return !size.isConstant() || size.constantPart() < kSmallestPadded; })) {
    return {};
  }
  Exprs padded =
      llvm::map_to_vector<4>(sizes, [](const Expr& size) { return Ranges().ceilDiv(size, kAlignment) * kAlignment; });
  // The number of rows matters only where it is the length of a row in memory.
  if (call.layout("self").getStrides()[0] != 1) padded[0] = sizes[0];
  if (padded == sizes) return {};

  SmallVector<Type> layouts;
  auto addLayout = [&](ExprRange shape, bool transposed) {
    Exprs strides = transposed ? Exprs{1, shape[0]} : Exprs{shape[1], 1};
    layouts.push_back(ViewType::get(builder.getContext(), call.dtype(), shape, strides, 0));
    return strides;
  };
  // A transposed operand is padded as it lies in memory, so that products that share it share the padded copy.
  auto pad = [&](StringRef name, ExprRange shape) -> Value {
    Tensor x = call[name];
    bool transposed = call.layout(name).getStrides()[0] == 1;
    addLayout(shape, transposed);
    Exprs stored = transposed ? Exprs{shape[1], shape[0]} : Exprs(shape);
    if (transposed) x = x.reindex({x.size(1), x.size(0)}, {Expr::dim(1), Expr::dim(0)});
    x = x.over(x.constant(0).expand(stored), identityIndex(2));
    return PackOp::create(builder, tensorType(x.numel(), x.dtype()), x.value(), contiguousStrides(stored));
  };
  SmallVector<Value> operands{pad("self", {padded[0], padded[1]}), pad("mat2", {padded[1], padded[2]})};
  Exprs strides = addLayout({padded[0], padded[2]}, false);
  AtenOp op = call.op();
  auto product =
      CallOp::create(builder, TypeRange(tensorType(padded[0] * padded[2], call.dtype())), op.getCallee(), operands,
                     builder.getTypeArrayAttr(layouts), ArrayRef<int32_t>(), op.getNode(), ArrayRef<int32_t>());
  return {Tensor(builder, product.getResult(0), call.dtype()).reindex(call.sizes(), dot(identityIndex(2), strides))};
}

Results addOuterProduct(const Call& call) {
  if (!call.dtype().isF32() && !call.dtype().isF64()) return {};
  Tensor beta = call.get("beta", call.dtype());
  Tensor product =
      call.get("alpha", call.dtype()) * call.get("vec1", call.dtype()).along(0, 2) * call.get("vec2", call.dtype());
  return {where(equal(beta, 0), product, beta * call.get("self", call.dtype()) + product)};
}

Results cross(const Call& call) {
  int64_t dim = call["self"].wrap(call.integer("dim"));
  auto next = [&](StringRef name, int64_t steps) {
    Exprs index = identityIndex(call.sizes().size());
    index[dim] = Ranges(call.sizes()).mod(index[dim] + steps, 3);
    return call[name].widen().expand(call.sizes()).reindex(call.sizes(), index);
  };
  if (call["self"].isFloat() && bytesPerElement(call.dtype()) == 2) return {};
  return {next("self", 1) * next("other", 2) - next("self", 2) * next("other", 1)};
}

}  // namespace

void addMatmulRules(Rules& rules) {
  rules["mm"] = paddedMatmul;
  rules["addr"] = addOuterProduct;
  rules["linalg_cross"] = cross;
}

}  // namespace bide::decompose
