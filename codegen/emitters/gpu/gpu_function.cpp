#include "codegen/emitters/gpu/gpu_function.h"

#include "codegen/import/type_conversion.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace bide {
namespace {

constexpr int64_t kDescriptorBytes = 128;
/// TMA's swizzle repeats after so many bytes.
constexpr uint64_t kSharedAlignment = 1024;
constexpr StringLiteral kSharedName = "bide_dynamic_shared";

/// The kernel waits for the one before it by itself, so that its launch overlaps the end of that one.
void overlapWithPredecessor(LLVM::LLVMFuncOp function) {
  auto builder = ImplicitLocOpBuilder::atBlockBegin(function.getLoc(), &function.front());
  NVVM::GriddepcontrolOp::create(builder, NVVM::GridDepActionKind::wait);
  NVVM::GriddepcontrolOp::create(builder, NVVM::GridDepActionKind::launch_dependents);
  // A load of memory that never changes could be moved above the wait.
  function.walk([](LLVM::LoadOp load) { load.setInvariant(false); });
}

LLVM::GlobalOp dynamicSharedMemory(ModuleOp module) {
  if (auto known = module.lookupSymbol<LLVM::GlobalOp>(kSharedName)) return known;
  auto builder = ImplicitLocOpBuilder::atBlockBegin(module.getLoc(), module.getBody());
  return LLVM::GlobalOp::create(builder, LLVM::LLVMArrayType::get(builder.getI8Type(), 0), /*isConstant=*/false,
                                LLVM::Linkage::External, kSharedName, Attribute(), kSharedAlignment, kSharedMemory);
}

Value shuffleWord(VectorBuilder& lanes, NVVM::ShflKind kind, Value word, const Expr& offset) {
  Type i32 = lanes.builder().getI32Type();
  std::array operands{lanes.constant(i32, -1), lanes.resize(word, i32), lanes.resize(lanes.index(offset), i32),
                      lanes.constant(i32, kWarpSize - 1)};
  return NVVM::ShflOp::create(lanes.builder(), i32, operands[0], operands[1], operands[2], operands[3], kind,
                              UnitAttr());
}

/// The value of the thread whose number differs in the bit `distance`.
Value shuffle(VectorBuilder& lanes, Value value, int64_t distance) {
  ImplicitLocOpBuilder& builder = lanes.builder();
  Type bits = builder.getIntegerType(value.getType().getIntOrFloatBitWidth());
  auto exchange = [&](Value word) { return shuffleWord(lanes, NVVM::ShflKind::bfly, word, distance); };
  Value word = builder.createOrFold<arith::BitcastOp>(bits, value);
  Value result = exchange(word);
  if (bits.isInteger(64)) {
    Value half = lanes.constant(bits, 32);
    Value high =
        lanes.apply<arith::ShLIOp>(lanes.resize(exchange(lanes.apply<arith::ShRUIOp>(word, half)), bits), half);
    result = lanes.apply<arith::OrIOp>(high, arith::ExtUIOp::create(builder, bits, result));
  }
  return builder.createOrFold<arith::BitcastOp>(value.getType(), lanes.resize(result, bits));
}

}  // namespace

GpuFunction::GpuFunction(ArrayRef<KernelAnalysis> members, const Shape& shape, ModuleOp module,
                         compiler::Kernel& kernel)
    : kernel_(kernel),
      blocks_(shape.blocks.estimate()),
      builder_(ImplicitLocOpBuilder::atBlockEnd(members[0].kernel.getLoc(), module.getBody())),
      lanes_(builder_, shape.lanes, builder_.getIntegerType(members[0].narrowIndices ? 32 : 64)) {
  kernel.tasks = toSize(shape.blocks);
  kernel.threadsPerBlock = static_cast<int>(shape.threads);
  kernel.sharedBytes = static_cast<int>(shape.sharedBytes);
  kernel.tensorMaps = shape.tensorMaps;

  MLIRContext* context = module.getContext();
  SmallVector<Type> parameters(shape.tensorMaps.empty() ? 1 : 2, LLVM::LLVMPointerType::get(context));
  function_ = LLVM::LLVMFuncOp::create(builder_, kernel.name,
                                       LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(context), parameters));
  auto passByValue = [&](unsigned number, Type type, int64_t alignment) {
    function_.setArgAttr(number, LLVM::LLVMDialect::getByValAttrName(), TypeAttr::get(type));
    function_.setArgAttr(number, LLVM::LLVMDialect::getAlignAttrName(), builder_.getI64IntegerAttr(alignment));
  };
  Type run = LLVM::LLVMArrayType::get(builder_.getI64Type(),
                                      llvm::sum_of(llvm::map_range(members, std::mem_fn(&KernelAnalysis::wordCount))));
  passByValue(0, LLVM::LLVMArrayType::get(run, kernel.batch), sizeof(int64_t));
  if (!shape.tensorMaps.empty()) {
    passByValue(1, LLVM::LLVMArrayType::get(builder_.getI8Type(), kDescriptorBytes * shape.tensorMaps.size()),
                kDescriptorBytes / 2);
    function_.setArgAttr(1, NVVM::NVVMDialect::getGridConstantAttrName(), builder_.getUnitAttr());
  }
  function_->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(), builder_.getUnitAttr());
  function_->setAttr(NVVM::NVVMDialect::getMaxntidAttrName(),
                     builder_.getDenseI32ArrayAttr({kernel.threadsPerBlock, 1, 1}));
  if (shape.residentBlocks != 0)
    function_->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(), builder_.getI32IntegerAttr(shape.residentBlocks));

  builder_.setInsertionPointToStart(function_.addEntryBlock(builder_));
  Type i32 = builder_.getI32Type();
  words_ = function_.getArgument(0);
  if (kernel.batch > 1)
    words_ = LLVM::GEPOp::create(builder_, words_.getType(), run, words_,
                                 ValueRange(NVVM::BlockIdYOp::create(builder_, i32)));
  block = lanes_.variable(NVVM::BlockIdXOp::create(builder_, i32), shape.blocks);
  thread = lanes_.variable(NVVM::ThreadIdXOp::create(builder_, i32), shape.threads);
  if (shape.sharedBytes != 0) shared_ = LLVM::AddressOfOp::create(builder_, dynamicSharedMemory(module));
}

void GpuFunction::finish(const compiler::Target& target) {
  LLVM::ReturnOp::create(builder_, ValueRange());
  // It saves a microsecond a kernel, and costs a little for each block.
  constexpr int64_t kMaxOverlappedBlocks = 32768;
  kernel_.waitsForPredecessor =
      target.kind == compiler::Target::Kind::Cuda && target.architecture >= 90 && blocks_ < kMaxOverlappedBlocks;
  if (kernel_.waitsForPredecessor) overlapWithPredecessor(function_);
}

Value GpuFunction::tensorMap(int number) {
  Value all = function_.getArgument(1);
  return LLVM::GEPOp::create(builder_, all.getType(), builder_.getI8Type(), all,
                             ArrayRef<LLVM::GEPArg>{static_cast<int32_t>(number * kDescriptorBytes)});
}

Value GpuFunction::shared(const Expr& bytes) {
  return LLVM::GEPOp::create(builder_, shared_.getType(), builder_.getI8Type(), shared_,
                             ValueRange(lanes_.index(bytes)));
}

Value wordOfThread(VectorBuilder& lanes, Value word, const Expr& inWarp) {
  return shuffleWord(lanes, NVVM::ShflKind::idx, word, inWarp);
}

Value butterfly(VectorBuilder& lanes, ReduceKind kind, Value value, int64_t first, int64_t end) {
  for (int64_t distance = first; distance < end; distance *= 2)
    value = combine(lanes.builder(), kind, value, shuffle(lanes, value, distance));
  return value;
}

std::pair<Expr, Value> clamp(VectorBuilder& lanes, const Expr& index, const Expr& end) {
  Value active = lanes.inRange(index, end);
  if (!active) return {index, {}};
  return {lanes.variable(lanes.apply<arith::MinUIOp>(lanes.index(index), lanes.index(end - 1)), end), active};
}

}  // namespace bide
