#include "codegen/lowering/lower.h"

#include "codegen/emitters/emit.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/NVVMToLLVM/NVVMToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Transforms/DialectConversion.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

using namespace mlir;

namespace bide {

void registerKernelDialects(DialectRegistry& registry) {
  registry.insert<cf::ControlFlowDialect, scf::SCFDialect, ub::UBDialect>();
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
}

void loadKernelDialects(MLIRContext& context) {
  DialectRegistry registry;
  registerKernelDialects(registry);
  context.appendDialectRegistry(registry);
  context.loadAllAvailableDialects();
}

Value callExternal(ImplicitLocOpBuilder& builder, ModuleOp module, StringRef name, Type result, ValueRange arguments) {
  auto function = module.lookupSymbol<LLVM::LLVMFuncOp>(name);
  if (!function) {
    auto outer = ImplicitLocOpBuilder::atBlockBegin(builder.getLoc(), module.getBody());
    function = LLVM::LLVMFuncOp::create(outer, name,
                                        LLVM::LLVMFunctionType::get(result, llvm::to_vector(arguments.getTypes())));
  }
  return LLVM::CallOp::create(builder, function, arguments).getResult();
}

/// LLVM would take a bfloat16 operand of such a result to fit in a half, whose range is far smaller.
bool narrowsToHalf(ModuleOp module) {
  auto stopAtHalf = [](arith::TruncFOp op) {
    return getElementTypeOrSelf(op.getType()).isF16() ? WalkResult::interrupt() : WalkResult::advance();
  };
  return module.walk(stopAtHalf).wasInterrupted();
}

LogicalResult convertToLlvm(ModuleOp module, bool forHost) {
  MLIRContext* context = module.getContext();
  if (forHost || narrowsToHalf(module)) {
    // The x86 conversion to bfloat16 flushes denormals, or calls a library.
    RewritePatternSet expansions(context);
    arith::populateExpandBFloat16Patterns(expansions);
    walkAndApplyPatterns(module, std::move(expansions));
  }
  if (!forHost) {
    // LLVM has no intrinsics for these ops, which become inline PTX.
    RewritePatternSet assembly(context);
    populateNVVMToLLVMConversionPatterns(assembly);
    walkAndApplyPatterns(module, std::move(assembly));
  }
  LLVMTypeConverter types(context);
  RewritePatternSet patterns(context);
  populateSCFToControlFlowConversionPatterns(patterns);
  arith::populateArithToLLVMConversionPatterns(types, patterns);
  cf::populateControlFlowToLLVMConversionPatterns(types, patterns);
  ub::populateUBToLLVMConversionPatterns(types, patterns);
  populateMathToLLVMConversionPatterns(types, patterns);
  LLVMConversionTarget target(*context);
  target.addLegalDialect<NVVM::NVVMDialect>();
  target.addLegalOp<ModuleOp>();
  return applyFullConversion(module, target, std::move(patterns));
}

}  // namespace bide
