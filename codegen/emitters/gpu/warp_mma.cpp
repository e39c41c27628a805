#include "codegen/emitters/gpu/warp_mma.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace bide {

WarpMma::WarpMma(GpuFunction& function, int64_t threads, Type dtype)
    : function_(function),
      lanes_(function.lanes()),
      builder_(lanes_.builder()),
      threads_(threads),
      dtype_(dtype),
      size_(bytesPerElement(dtype)) {
  auto variable = [&](const Expr& value, int64_t extent) { return lanes_.variable(lanes_.index(value), extent); };
  const Ranges& ranges = lanes_.ranges();
  // The shuffle shows ptxas that branches on this do not split a warp.
  warp = lanes_.variable(wordOfThread(lanes_, lanes_.index(ranges.div(function.thread, kWarpSize)), 0),
                         threads / kWarpSize);
  quad = variable(ranges.div(ranges.mod(function.thread, kWarpSize), 4), 8);
  inQuad = variable(ranges.mod(function.thread, 4), 4);
}

Expr WarpMma::interleave(const Expr& place) const {
  const Ranges& ranges = lanes_.ranges();
  auto digit = [&](int64_t weight, int64_t base) { return ranges.mod(ranges.div(place, weight), base); };
  return ranges.div(place, kMmaSide) * kMmaSide + digit(2, 4) * 4 + digit(8, 2) * 2 + digit(1, 2);
}

void WarpMma::copyAsync(const SharedMatrix& to, const GlobalMatrices& from, ExprRange corner, bool interleaved) {
  const Ranges& ranges = lanes_.ranges();
  int64_t perRow = to.rowBytes / kCopyBytes;
  Type i32 = builder_.getI32Type();
  for (int64_t first = 0; first < to.rows * perRow; first += threads_) {
    Expr number = function_.thread + first;
    Expr place = ranges.div(number, perRow);
    Expr byte = ranges.mod(number, perRow) * kCopyBytes;
    Expr row = corner[1] + (interleaved ? interleave(place) : place);
    Expr column = corner[2] + ranges.div(byte, size_);
    lanes_.when(lanes_.inRange(number, to.rows * perRow), [&] {
      ViewType view = from.layout;
      Value inside = lanes_.both(lanes_.inRange(row, view.size(1)), lanes_.inRange(column, view.size(2)));
      Value element = lanes_.index(corner[0] * view.stride(0) + row * view.stride(1) + column + view.offset());
      Value source = LLVM::GEPOp::create(builder_, from.base.getType(), dtype_, from.base,
                                         ValueRange(lanes_.select(inside, element, lanes_.index(0))));
      Value read = inside ? lanes_.select(inside, lanes_.constant(i32, kCopyBytes), lanes_.constant(i32, 0)) : Value();
      NVVM::CpAsyncOp::create(builder_, function_.shared(to.start + place * to.pitch() + byte), source, kCopyBytes,
                              NVVM::LoadCacheModifierKind::CG, read);
    });
  }
}

void WarpMma::commitCopies() { NVVM::CpAsyncCommitGroupOp::create(builder_); }

void WarpMma::awaitCopies(int pending) {
  NVVM::CpAsyncWaitGroupOp::create(builder_, pending);
  NVVM::Barrier0Op::create(builder_);
}

WarpMma::Fragment WarpMma::load(const SharedMatrix& matrix, const Expr& row, const Expr& term, bool transposed,
                                Side side) {
  const Ranges& ranges = lanes_.ranges();
  // Each thread names one row of one quarter.
  Expr downHalf = ranges.mod(ranges.div(function_.thread, 8), 2);
  Expr acrossHalf = ranges.mod(ranges.div(function_.thread, 16), 2);
  if (transposed != (side == Side::Right)) std::swap(downHalf, acrossHalf);
  Expr down = (transposed ? term : row) + downHalf * 8 + ranges.mod(function_.thread, 8);
  Expr across = (transposed ? row : term) * size_ + acrossHalf * kCopyBytes;
  MLIRContext* context = builder_.getContext();
  Type i32 = builder_.getI32Type();
  Value quarters =
      NVVM::LdMatrixOp::create(builder_, LLVM::LLVMStructType::getLiteral(context, {i32, i32, i32, i32}),
                               function_.shared(matrix.start + down * matrix.pitch() + across), 4,
                               transposed ? NVVM::MMALayout::col : NVVM::MMALayout::row,
                               NVVM::LdStMatrixShapeAttr::get(context, 8, 8), NVVM::LdStMatrixEltType::B16);
  Fragment block;
  for (auto [number, quarter] : llvm::enumerate(block)) {
    quarter = LLVM::ExtractValueOp::create(builder_, quarters, static_cast<int64_t>(number));
    // The tensor cores would cut a float32 off, where cuBLAS rounds it.
    constexpr int64_t kHalfOfLastPlace = 0x1000;
    if (dtype_.isF32()) {
      Value number = arith::BitcastOp::create(builder_, dtype_, quarter);
      Value isNan = arith::CmpFOp::create(builder_, arith::CmpFPredicate::UNO, number, number);
      quarter = lanes_.select(isNan, lanes_.constant(i32, -1),
                              lanes_.apply<arith::AddIOp>(quarter, lanes_.constant(i32, kHalfOfLastPlace)));
    }
  }
  if (side == Side::Right) std::swap(block[1], block[2]);
  return block;
}

WarpMma::Fragment WarpMma::transpose(const Fragment& block) {
  Fragment result{block[0], block[2], block[1], block[3]};
  for (Value& quarter : result) {
    // NVVM has no op for this instruction.
    quarter = LLVM::InlineAsmOp::create(builder_, quarter.getType(), quarter,
                                        "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r",
                                        /*has_side_effects=*/true, /*is_align_stack=*/false, LLVM::TailCallKind::None,
                                        LLVM::AsmDialectAttr(), ArrayAttr())
                  .getRes();
  }
  return result;
}

void WarpMma::multiply(const Fragment& a, const Fragment& b, MutableArrayRef<Value> sums) {
  MLIRContext* context = builder_.getContext();
  NVVM::MMATypes type = dtype_.isF16() ? NVVM::MMATypes::f16 : NVVM::MMATypes::bf16;
  if (dtype_.isF32()) type = NVVM::MMATypes::tf32;
  auto typeAttr = NVVM::MMATypesAttr::get(context, type);
  auto operands = [&](ArrayRef<Value> words) {
    return llvm::map_to_vector(words, [&](Value word) -> Value {
      return dtype_.isF16() ? LLVM::BitcastOp::create(builder_, VectorType::get(2, dtype_), word) : word;
    });
  };
  Type f32 = builder_.getF32Type();
  for (size_t half = 0; half < 2; ++half) {
    MutableArrayRef<Value> own = sums.slice(4 * half, 4);
    Value added = NVVM::MmaOp::create(
        builder_, LLVM::LLVMStructType::getLiteral(context, {f32, f32, f32, f32}),
        NVVM::MMAShapeAttr::get(context, kMmaSide, kMmaSide / 2, static_cast<int>(kMmaTermBytes / size_)),
        NVVM::MMAB1OpAttr(), NVVM::MMAIntOverflowAttr(), NVVM::MMALayout::row, NVVM::MMALayout::col, typeAttr, typeAttr,
        operands(a), operands({b.at(half), b.at(half + 2)}), ValueRange(own));
    for (auto [number, sum] : llvm::enumerate(own))
      sum = LLVM::ExtractValueOp::create(builder_, added, static_cast<int64_t>(number));
  }
}

VectorBuilder::Carried WarpMma::zeros(int64_t count) {
  return VectorBuilder::Carried(count, arith::ConstantOp::create(builder_, builder_.getF32FloatAttr(0)));
}

void WarpMma::storePair(Value address, Value first, Value second) {
  VectorBuilder pairs(builder_, 2, lanes_.indexType());
  Value pair = pairs.assemble([&](int64_t lane) { return lane == 0 ? first : second; });
  if (!dtype_.isF32()) pair = arith::TruncFOp::create(builder_, pairs.vectorOf(dtype_), pair);
  LLVM::StoreOp::create(builder_, pair, address, 2 * size_);
}

}  // namespace bide
