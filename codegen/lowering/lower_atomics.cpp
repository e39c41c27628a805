// LLVM would turn an atomic addition of a vector into a loop of compare-and-swap.
#include "codegen/emitters/vector_builder.h"
#include "codegen/lowering/lower.h"

using namespace mlir;

namespace bide {

void lowerVectorAtomics(ModuleOp module, bool native) {
  module.walk([&](LLVM::AtomicRMWOp op) {
    auto vector = dyn_cast<VectorType>(op.getType());
    if (!vector) return;
    ImplicitLocOpBuilder builder(op.getLoc(), op);
    VectorBuilder lanes(builder, vector.getNumElements(), builder.getI32Type());
    Type element = vector.getElementType();
    int64_t size = bytesPerElement(element);
    Value words =
        LLVM::BitcastOp::create(builder, VectorType::get(lanes.count() * size / 4, builder.getI32Type()), op.getVal());
    for (int32_t lane = 0; lane < lanes.count(); lane += native ? static_cast<int32_t>(16 / size) : 1) {
      Value address =
          LLVM::GEPOp::create(builder, op.getPtr().getType(), element, op.getPtr(), ArrayRef<LLVM::GEPArg>{lane});
      if (!native) {
        LLVM::AtomicRMWOp::create(builder, op.getBinOp(), address, lanes.extract(op.getVal(), lane), op.getOrdering(),
                                  "device");
        continue;
      }
      SmallVector<Value> operands{address};
      for (int64_t word = 0; word < 4; ++word) operands.push_back(lanes.extract(words, (lane * size / 4) + word));
      std::string type = element.isBF16() ? "noftz.v4.bf16x2" : "noftz.v4.f16x2";
      if (element.isF32()) type = "v4.f32";
      LLVM::InlineAsmOp::create(builder, TypeRange(), operands, "red.global.add." + type + " [$0], {$1, $2, $3, $4};",
                                "l,r,r,r,r",
                                /*has_side_effects=*/true, /*is_align_stack=*/false, LLVM::TailCallKind::None,
                                LLVM::AsmDialectAttr(), ArrayAttr());
    }
    op.erase();
  });
}

}  // namespace bide
