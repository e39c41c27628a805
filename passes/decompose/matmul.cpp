// Matmuls stay library calls, but for two things on a GPU. A product of a few rows and a matrix of weights is a row
// reduction, which fuses with its siblings and with what follows. Large ones are padded so that rows start on 16 bytes,
// which the fast tensor-core kernels need. The padding fuses into the ops on either side.
#include "passes/decompose/rule.h"

using namespace mlir;

namespace bide::decompose {
namespace {

constexpr int64_t kAlignment = 8;
constexpr int64_t kMinPadded = 256;
constexpr int64_t kMaxGeneratedRows = 8;
/// Below this, a kernel's compile would cost more than it could gain.
constexpr int64_t kMinGeneratedSide = 128;
/// Each row after the first reads the weights again, from the L2 cache. So many bytes take as long as cuBLASLt's start.
constexpr int64_t kMaxRereadBytes = 20 << 20;

bool isWorthReducing(const Call& call, StringRef first) {
  Tensor weights = call["mat2"];
  Type dtype = call.dtype();
  int64_t rows = call.sizes()[0].estimate();
  auto isLong = [](const Expr& size) { return size.isConstant() && size.constantPart() >= kMinGeneratedSide; };
  return weights.isFloat() && !dtype.isF64() && weights.dtype() == dtype && call[first].dtype() == dtype &&
         call.sizes()[0].isConstant() && rows <= kMaxGeneratedRows && llvm::all_of(weights.sizes(), isLong) &&
         call.layout("mat2").getStrides()[0] == 1 && (rows - 1) * bytesOf(weights.value()) <= kMaxRereadBytes;
}

Results reduceProducts(const Call& call, StringRef first) {
  Exprs space{call.sizes()[0], call.sizes()[1], call[first].size(1)};
  Tensor x = call[first].reindex(space, {space[0] == 1 ? 0 : Expr::dim(0), Expr::dim(2)});
  Tensor weights = call["mat2"].reindex(space, {Expr::dim(2), Expr::dim(1)});
  Tensor product = (weights.widen() * x.widen()).sum(2).reshape(call.sizes());
  if (!call.has("mat1")) return {product};
  Tensor beta = call.get("beta", product.dtype());
  product = product * call.get("alpha", product.dtype());
  return {where(equal(beta, 0), product, call.get("self", product.dtype()) * beta + product)};
}

Tensor padded(const Tensor& x, ExprRange sizes) {
  return x.over(x.constant(0).expand(sizes), identityIndex(sizes.size()));
}

/// A transposed operand is padded as it lies in memory, so that matmuls that share it share the padded copy.
Stored paddedMatrix(const Call& call, StringRef name, const Exprs& sizes) {
  auto transpose = [](Exprs dims) {
    std::swap(dims.end()[-1], dims.end()[-2]);
    return dims;
  };
  Tensor x = call[name];
  if (call.layout(name).getStrides().end()[-2] != 1) return store(padded(x, sizes), contiguousStrides(sizes));
  Tensor transposed = x.reindex(transpose(x.sizes()), transpose(identityIndex(sizes.size())));
  Exprs strides = contiguousStrides(transpose(sizes));
  return {.flat = store(padded(transposed, transpose(sizes)), strides).flat,
          .layout = ViewType::get(x.dtype().getContext(), x.dtype(), sizes, transpose(strides), 0)};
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
  operands.append({paddedMatrix(call, first, {rows, terms}), paddedMatrix(call, "mat2", {terms, columns})});
  auto result = ViewType::get(call.dtype().getContext(), call.dtype(), Exprs{rows, columns}, Exprs{columns, 1}, 0);
  return {call.callLibrary(operands, result)[0].reindex(call.sizes(), identityIndex(2))};
}

Results matmul(const Call& call) {
  StringRef first = call.has("mat1") ? "mat1" : "self";
  require(call.sizes().size() == 2 && call[first].rank() == 2 && call["mat2"].rank() == 2);
  return call.options().gpu && isWorthReducing(call, first) ? reduceProducts(call, first) : paddedMatmul(call);
}

/// Many small products, as of attention in windows of 49. Only the sizes that run along memory are padded.
Results paddedBatches(const Call& call) {
  constexpr int64_t kMinElements = 1 << 21;
  constexpr int64_t kMinSide = 32;
  require(call.sizes().size() == 3 && call["self"].rank() == 3 && call["mat2"].rank() == 3);
  Exprs sizes{call.sizes()[1], call["self"].size(2), call.sizes()[2]};
  Expr batch = call.sizes()[0];
  auto isSmall = [](const Expr& size) { return !size.isConstant() || size.constantPart() < kMinSide; };
  if (!call.options().gpu || bytesPerElement(call.dtype()) != 2 || !call.op().getMutated().empty() ||
      call["self"].dtype() != call.dtype() || llvm::any_of(sizes, isSmall) ||
      std::max(product(call.sizes()).estimate(), call["self"].numel().estimate()) < kMinElements)
    return {};
  auto isTransposed = [&](StringRef name) { return call.layout(name).getStrides()[1] == 1; };
  Exprs aligned = sizes;
  for (int side : {isTransposed("self") ? 0 : 1, isTransposed("mat2") ? 1 : 2, 2})
    aligned[side] = Ranges().ceilDiv(sizes[side], kAlignment) * kAlignment;
  if (aligned == sizes) return {};
  Stored first = paddedMatrix(call, "self", {batch, aligned[0], aligned[1]});
  Stored second = paddedMatrix(call, "mat2", {batch, aligned[1], aligned[2]});
  Exprs whole{batch, aligned[0], aligned[2]};
  auto result = ViewType::get(call.dtype().getContext(), call.dtype(), whole, contiguousStrides(whole), 0);
  return {call.callLibrary({first, second}, result)[0].reindex(call.sizes(), identityIndex(3))};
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

bool multipliesOnTensorCores(AtenOp op) {
  if (op.getOpaque() || !llvm::is_contained({"mm", "addmm", "bmm"}, op.getCallee())) return false;
  auto isOne = [&](StringRef name) {
    Attribute factor = op.getArgs().get(name);
    return !factor || matchPattern(factor, m_One()) || matchPattern(factor, m_OneFloat());
  };
  Type dtype = getElementTypeOrSelf(op.getResult(0));
  return isOne("alpha") && isOne("beta") &&
         (dtype.isF16() || dtype.isBF16() || (dtype.isF32() && op.getArgs().contains("tf32")));
}

void addMatmulRules(Rules& rules) {
  rules["mm"] = rules["addmm"] = matmul;
  rules["bmm"] = paddedBatches;
  rules["addr"] = addOuterProduct;
  rules["linalg_cross"] = cross;
}

}  // namespace bide::decompose
