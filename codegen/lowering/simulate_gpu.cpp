// Replaces NVVM's ops by calls into the simulator.
#include "codegen/backend/simulated_tensor_cores.h"
#include "codegen/emitters/vector_builder.h"
#include "codegen/lowering/lower.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace bide {
namespace {

/// The sums of the widest wgmma, and its other words.
constexpr int64_t kMaxWords = 128 + 8;

class Simulation {
 public:
  explicit Simulation(LLVM::LLVMFuncOp function)
      : function_(function),
        builder_(function.getLoc(), function.getContext()),
        lanes_(builder_, 1, builder_.getI64Type()) {}

  void run() {
    function_->setDiscardableAttrs(builder_.getDictionaryAttr({}));
    function_.removeArgAttrsAttr();
    // The simulator gives fibers to a kernel whose first block waits, and that block may be of a member that need not.
    auto findWait = [](Operation* op) {
      return isa<NVVM::ShflOp, NVVM::Barrier0Op>(op) ? WalkResult::interrupt() : WalkResult::advance();
    };
    if (function_.walk(findWait).wasInterrupted()) {
      builder_.setInsertionPointToStart(&function_.front());
      NVVM::Barrier0Op::create(builder_);
    }
    function_.walk([&](Operation* op) {
      builder_.setInsertionPoint(op);
      if (auto atomic = dyn_cast<LLVM::AtomicRMWOp>(op)) atomic.removeSyncscopeAttr();
      if (!replaceBlockOp(op)) replaceTensorCoreOp(op);
    });
  }

 private:
  Value call(StringRef name, Type result, ValueRange arguments) {
    return callExternal(builder_, function_->getParentOfType<ModuleOp>(), name, result, arguments);
  }

  bool replaceBlockOp(Operation* op) {
    auto replace = [&](StringRef name, ValueRange arguments) {
      Value result = call(name, op->getNumResults() == 1 ? op->getResultTypes()[0] : builder_.getI32Type(), arguments);
      if (op->getNumResults() == 1) op->getResult(0).replaceAllUsesWith(result);
      op->erase();
      return true;
    };
    if (auto shuffle = dyn_cast<NVVM::ShflOp>(op))
      return replace(shuffle.getKind() == NVVM::ShflKind::idx ? simulator::kWordOfThread : simulator::kShuffle,
                     {shuffle.getVal(), shuffle.getOffset()});
    if (auto address = dyn_cast<LLVM::AddressOfOp>(op)) {
      auto global = SymbolTable::lookupNearestSymbolFrom<LLVM::GlobalOp>(op, address.getGlobalNameAttr());
      return global.getLinkage() == LLVM::Linkage::External && replace(simulator::kShared, {});
    }
    if (isa<NVVM::ThreadIdXOp>(op)) return replace(simulator::kThread, {});
    if (isa<NVVM::BlockIdXOp>(op)) return replace(simulator::kBlock, {});
    if (isa<NVVM::BlockIdYOp>(op)) return replace(simulator::kBatch, {});
    return isa<NVVM::Barrier0Op>(op) && replace(simulator::kBarrier, {});
  }

  template <typename Types>
  static int64_t typeCode(Types type) {
    simulator::MmaType code = type == Types::f16 ? simulator::MmaType::Float16 : simulator::MmaType::BFloat16;
    return static_cast<int64_t>(type == Types::tf32 ? simulator::MmaType::Tf32 : code);
  }

  void replaceTensorCoreOp(Operation* op) {
    constexpr int64_t kWholeCopy = 16;
    llvm::TypeSwitch<Operation*>(op)
        .Case([&](NVVM::CpAsyncOp copy) {
          if (!copy.getCpSize()) copy.getCpSizeMutable().assign(lanes_.constant(builder_.getI32Type(), kWholeCopy));
          replace(op, simulator::kCopyAsync);
        })
        .Case([&](NVVM::CpAsyncCommitGroupOp) { replace(op, simulator::kCommitCopies); })
        .Case([&](NVVM::CpAsyncWaitGroupOp wait) { replace(op, simulator::kAwaitCopies, {wait.getN()}); })
        .Case([&](NVVM::LdMatrixOp load) {
          replace(op, simulator::kLoadMatrices, {int64_t{load.getLayout() == NVVM::MMALayout::col}});
        })
        .Case([&](LLVM::InlineAsmOp assembly) {
          if (assembly.getAsmString().starts_with("movmatrix")) replace(op, simulator::kTransposeMatrix);
        })
        .Case([&](NVVM::MmaOp mma) {
          replace(op, simulator::kMma, {typeCode(mma.getMultiplicandAPtxTypeAttr().getValue())});
        })
        .Case([&](NVVM::MBarrierInitOp) { replace(op, simulator::kInitializeBarrier); })
        .Case([&](NVVM::MBarrierArriveOp) { replace(op, simulator::kArrive); })
        .Case([&](NVVM::MBarrierArriveExpectTxOp) { replace(op, simulator::kExpectBytes); })
        .Case([&](NVVM::MBarrierTryWaitOp) { replace(op, simulator::kAwaitPhase); })
        .Case([&](NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp) { replace(op, simulator::kCopyTensor); })
        .Case([&](NVVM::WgmmaMmaAsyncOp mma) {
          replace(op, simulator::kWarpgroupMma,
                  {typeCode(mma.getTypeA()), int64_t{mma.getLayoutA() == NVVM::MMALayout::col},
                   int64_t{mma.getLayoutB() == NVVM::MMALayout::row}, mma.getShape().getN() / 2});
        })
        // A simulated wgmma is done at once, and there is no cache and no limit on registers.
        .Case<NVVM::WgmmaFenceAlignedOp, NVVM::WgmmaGroupSyncAlignedOp, NVVM::WgmmaWaitGroupSyncOp,
              NVVM::FenceMbarrierInitOp, NVVM::SetMaxRegisterOp, NVVM::PrefetchOp>([&](auto) { op->erase(); });
  }

  void appendWords(Value value, SmallVector<Value>& words) {
    Type i64 = builder_.getI64Type();
    if (auto parts = dyn_cast<LLVM::LLVMStructType>(value.getType())) {
      for (int64_t part = 0; part < std::ssize(parts.getBody()); ++part)
        appendWords(LLVM::ExtractValueOp::create(builder_, value, part), words);
    } else if (isa<LLVM::LLVMPointerType>(value.getType())) {
      words.push_back(LLVM::PtrToIntOp::create(builder_, i64, value));
    } else {
      if (!value.getType().isInteger()) value = LLVM::BitcastOp::create(builder_, builder_.getI32Type(), value);
      words.push_back(lanes_.resize(value, i64));
    }
  }

  Value slot(int64_t number) {
    Type pointer = LLVM::LLVMPointerType::get(builder_.getContext());
    if (!slots_) {
      OpBuilder::InsertionGuard guard(builder_);
      builder_.setInsertionPointToStart(&function_.front());
      slots_ = LLVM::AllocaOp::create(builder_, pointer, builder_.getI64Type(), lanes_.index(kMaxWords));
    }
    return LLVM::GEPOp::create(builder_, pointer, builder_.getI64Type(), slots_, ValueRange(lanes_.index(number)));
  }

  void replace(Operation* op, StringRef name, ArrayRef<int64_t> constants = {}) {
    SmallVector<Value> words = llvm::map_to_vector(constants, [&](int64_t constant) { return lanes_.index(constant); });
    for (Value operand : op->getOperands()) appendWords(operand, words);
    for (int64_t number = 0; number < std::ssize(words); ++number)
      LLVM::StoreOp::create(builder_, words[number], slot(number));
    call(name, LLVM::LLVMVoidType::get(builder_.getContext()), slot(0));
    for (Value result : op->getResults()) {
      auto parts = dyn_cast<LLVM::LLVMStructType>(result.getType());
      Value value = parts ? Value(LLVM::PoisonOp::create(builder_, parts))
                          : LLVM::LoadOp::create(builder_, result.getType(), slot(0));
      for (int64_t part = 0; parts && part < std::ssize(parts.getBody()); ++part)
        value = LLVM::InsertValueOp::create(builder_, value,
                                            LLVM::LoadOp::create(builder_, parts.getBody()[part], slot(part)), part);
      result.replaceAllUsesWith(value);
    }
    op->erase();
  }

  LLVM::LLVMFuncOp function_;
  ImplicitLocOpBuilder builder_;
  VectorBuilder lanes_;
  Value slots_;
};

}  // namespace

void simulateGpu(ModuleOp module) {
  for (LLVM::LLVMFuncOp function : llvm::to_vector(module.getOps<LLVM::LLVMFuncOp>())) Simulation(function).run();
}

}  // namespace bide
