// Matmuls stay library calls. On a GPU, large ones are padded so that rows start on 16 bytes,
// which the fast tensor-core kernels need. The padding fuses into the ops on either side.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

constexpr int64_t kAlignment = 8;
constexpr int64_t kMinPadded = 256;

Tensor padded(const Tensor& x, ExprRange sizes) {
  return x.over(x.constant(0).expand(sizes), identityIndex(sizes.size()));
}

/// A transposed operand is padded as it lies in memory, so that matmuls that share it share the padded copy.
Stored paddedMatrix(const Call& call, StringRef name, const Expr& rows, const Expr& columns) {
  Tensor x = call[name];
  if (call.layout(name).getStrides()[0] != 1) return store(padded(x, {rows, columns}), {columns, 1});
  Tensor transposed = x.reindex({x.size(1), x.size(0)}, {Expr::dim(1), Expr::dim(0)});
  return {.flat = store(padded(transposed, {columns, rows}), {rows, 1}).flat,
          .layout = ViewType::get(x.dtype().getContext(), x.dtype(), Exprs{rows, columns}, Exprs{1, rows}, 0)};
}

Results paddedMatmul(const Call& call) {
  if (!call.options().gpu || bytesPerElement(call.dtype()) != 2 || !call.op().getMutated().empty()) return {};
  bool hasBias = call.has("mat1");
  StringRef first = hasBias ? "mat1" : "self";
  Exprs sizes{call.sizes()[0], call[first].size(1), call.sizes()[1]};
  auto isSmall = [](const Expr& size) { return !size.isConstant() || size.constantPart() < kMinPadded; };
  if (llvm::any_of(sizes, isSmall) || call[first].dtype() != call.dtype() || (hasBias && call["self"].rank() > 1))
    return {};
  Exprs aligned =
      llvm::map_to_vector<4>(sizes, [](const Expr& size) { return Ranges().ceilDiv(size, kAlignment) * kAlignment; });
  // The number of rows matters only where it is the length of a row in memory.
  if (call.layout(first).getStrides()[0] != 1) aligned[0] = sizes[0];
  if (aligned == sizes) return {};

  auto [rows, terms, columns] = std::tie(aligned[0], aligned[1], aligned[2]);
  SmallVector<Stored> operands;
  if (hasBias) operands.push_back(store(padded(call["self"].expand(sizes[2]), columns), {1}));
  operands.append({paddedMatrix(call, first, rows, terms), paddedMatrix(call, "mat2", terms, columns)});
  auto result = ViewType::get(call.dtype().getContext(), call.dtype(), Exprs{rows, columns}, Exprs{columns, 1}, 0);
  return {call.callLibrary(operands, result)[0].reindex(call.sizes(), identityIndex(2))};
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
  rules["mm"] = rules["addmm"] = paddedMatmul;
  rules["addr"] = addOuterProduct;
  rules["linalg_cross"] = cross;
}

}  // namespace bide::decompose
