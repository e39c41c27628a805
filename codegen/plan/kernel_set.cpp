#include "codegen/plan/kernel_set.h"

#include <deque>
#include <mutex>

#include "codegen/backend/host_jit.h"
#include "codegen/backend/llvm_backend.h"
#include "codegen/backend/ptxas.h"
#include "codegen/cache/archive.h"
#include "codegen/emitters/emit.h"
#include "codegen/import/origins.h"
#include "codegen/lowering/lower.h"
#include "codegen/plan/progress.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/ThreadPool.h"
#include "passes/kernel_body.h"

using namespace mlir;

namespace bide {

using compiler::Kernel;
using compiler::Target;

namespace {

/// Offsets move by multiples of this many elements, which keeps every vector as aligned as it was.
constexpr int64_t kOffsetUnit = 16;
constexpr size_t kCachedKernels = 4096;

/// The latest kernels of the process. Plans keep their own alive, so eviction costs a compile at most.
class KernelCache {
 public:
  static KernelCache& get() {
    static auto* const kInstance = new KernelCache;
    return *kInstance;
  }

  std::shared_ptr<const Kernel> find(StringRef name) {
    std::scoped_lock lock(mutex_);
    return kernels_.lookup(name);
  }

  void insert(const std::shared_ptr<const Kernel>& kernel) {
    std::scoped_lock lock(mutex_);
    if (kernels_.try_emplace(kernel->name, kernel).second) order_.push_back(kernel->name);
    if (order_.size() <= kCachedKernels) return;
    kernels_.erase(order_.front());
    order_.pop_front();
  }

 private:
  std::mutex mutex_;
  llvm::StringMap<std::shared_ptr<const Kernel>> kernels_;
  std::deque<std::string> order_;
};

int64_t takeOffset(BlockArgument argument) {
  auto buffer = dyn_cast<BufferType>(argument.getType());
  if (!buffer || argument.use_empty() || !buffer.getSize().isConstant()) return 0;
  int64_t offset = buffer.getSize().constantPart() - 1;
  for (Operation* user : argument.getUsers())
    offset = isa<LoadOp, StoreOp>(user) ? std::min(offset, indexExprs(user)[0].constantPart()) : 0;
  offset = std::max<int64_t>(offset, 0) / kOffsetUnit * kOffsetUnit;
  if (offset == 0) return 0;
  for (Operation* user : argument.getUsers()) setIndexExprs(user, indexExprs(user)[0] - offset);
  return offset * bytesPerElement(buffer.getElementType());
}

/// The first few of the ops in a kernel, as in "add_layer_norm_".
std::string labelOf(ArrayRef<KernelOp> kernels) {
  constexpr size_t kMaxOps = 5;
  llvm::SmallSetVector<StringRef, kMaxOps> names;
  Origins origins;
  for (KernelOp kernel : kernels) origins.merge(originsOf(kernel));
  for (auto [node, op] : origins) {
    StringRef name = op.take_while([](char c) { return llvm::isAlnum(c) || c == '_'; }).trim('_');
    for (StringRef prefix : {"foreach_", "native_"}) name.consume_front(prefix);
    if (names.size() < kMaxOps) names.insert(name);
  }
  return names.empty() ? "" : llvm::join(names, "_") + "_";
}

std::string digestOf(StringRef text) {
  return llvm::toHex(llvm::BLAKE3::hash<10>(llvm::arrayRefFromStringRef(text)), /*LowerCase=*/true);
}

}  // namespace

SmallVector<int64_t> normalizeKernel(KernelOp kernel) {
  if (kernel.getDestinations()) {
    // Whatever is read for the last time here may be what a destination held.
    SmallVector<int64_t> overwritten;
    for (OpOperand& operand : kernel->getOpOperands()) {
      auto sameType = [&](auto destination) {
        return std::get<0>(destination) >= 0 && std::get<1>(destination).getType() == operand.get().getType();
      };
      if (llvm::any_of(llvm::zip(kernel.getDestinations().value_or(ArrayRef<int64_t>()), kernel.getOutputs()),
                       sameType)) {
        overwritten.push_back(operand.getOperandNumber());
      }
    }
    if (!overwritten.empty())
      kernel->setAttr(kOverwrittenAttr, DenseI64ArrayAttr::get(kernel.getContext(), overwritten));
    kernel.removeDestinationsAttr();
  }
  return llvm::map_to_vector(kernel.getBody()->getArguments(), takeOffset);
}

std::string kernelName(KernelOp kernel, const Target& target) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  stream << static_cast<int>(target.kind) << ' ' << target.architecture << ' ' << target.smCount << ' '
         << target.threadsPerSm << ' ' << target.hasWgmma();

  kernel->print(stream, OpPrintingFlags().useLocalScope().assumeVerified());
  StringRef shape = "loop";
  if (kernel.getChunk() != 0) shape = "columns";
  if (!kernel.getBody()->getOps<RowReduceOp>().empty()) shape = kernel.getChunk() != 0 ? "rows_columns" : "rows";
  if (shape == "loop" && llvm::any_of(kernel.getTies(), [](int64_t tie) { return tie >= 0; })) shape = "scatter";
  if (hasContraction(kernel)) shape = kernel.getTile() ? "matmul" : "attention";
  return ("bide_" + shape + "_" + labelOf(kernel) + digestOf(text)).str();
}

std::string joinedName(ArrayRef<KernelOp> kernels, const Target& target) {
  std::string names;
  for (KernelOp kernel : kernels) names += kernelName(kernel, target);
  return "bide_joined_" + labelOf(kernels) + digestOf(names);
}

void emitKernel(ArrayRef<KernelOp> ops, const Target& target, ModuleOp module, Kernel& kernel) {
  if (ops.size() > 1)
    return emitSideBySide(SmallVector<KernelAnalysis, 0>(ops.begin(), ops.end()), target, module, kernel);
  KernelAnalysis analysis(ops[0]);
  if (target.isGpu()) {
    emitForGpu(analysis, target, module, kernel);
  } else {
    emitForCpu(analysis, hostVectorBytes(), module, kernel);
  }
}

void lowerKernels(ModuleOp module, const Target& target) {
  bool forHost = target.kind != Target::Kind::Cuda;
  lowerVectorAtomics(module, /*native=*/!forHost);
  if (target.kind == Target::Kind::Simulator) simulateGpu(module);
  if (forHost) {
    lowerMathForCpu(module, hostVectorBytes());
  } else {
    lowerMathForGpu(module);
  }
  if (failed(convertToLlvm(module, forHost))) throw std::runtime_error("cannot lower a kernel to the LLVM dialect");
}

std::shared_ptr<const Kernel> KernelSet::add(ArrayRef<KernelOp> ops, const std::string& name, int batch) {
  std::shared_ptr<const Kernel>& kernel = known_[name];
  if (!kernel) kernel = KernelCache::get().find(name);
  if (!kernel)
    kernel = missing_.emplace_back(ops, std::make_shared<Kernel>(Kernel{.name = name, .batch = batch})).second;
  return kernel;
}

std::string KernelSet::diskKeyOf(const Kernel& kernel) const { return kernel.name + assemblerVersion(target_); }

void KernelSet::install(std::string code, Kernel& kernel) const {
  if (target_.kind == Target::Kind::Cuda) {
    kernel.ptx = std::move(code);
  } else {
    loadObject(code, kernel);
  }
}

bool KernelSet::load(compiler::Plan& plan) {
  llvm::erase_if(missing_, [&](const auto& missing) {
    Kernel& kernel = *missing.second;
    std::optional<std::string> entry = disk_.read(diskKeyOf(kernel));
    if (!entry) return false;
    std::string code;
    Archive(std::move(*entry))
        .read(kernel.threadsPerBlock, kernel.sharedBytes, kernel.tensorMaps, kernel.grain, kernel.tasks,
              kernel.waitsForPredecessor, code, kernel.cubin);
    install(std::move(code), kernel);
    KernelCache::get().insert(missing.second);
    ++plan.kernelsFromDisk;
    return true;
  });
  return missing_.empty();
}

void KernelSet::compileOne(ArrayRef<KernelOp> ops, Kernel& kernel) const {
  OwningOpRef<ModuleOp> module = ModuleOp::create(ops[0]->getLoc());
  emitKernel(ops, target_, *module, kernel);
  lowerKernels(*module, target_);
  std::string code = runBackend(*module, target_, BackendOutput::Code);
  kernel.cubin = assemble(code, target_);
  Archive entry;
  entry.write(kernel.threadsPerBlock, kernel.sharedBytes, kernel.tensorMaps, kernel.grain, kernel.tasks,
              kernel.waitsForPredecessor, code, kernel.cubin);
  // The assembler may have failed for a passing reason, such as a full disk.
  if (!kernel.cubin.empty() || target_.ptxas.empty()) disk_.write(diskKeyOf(kernel), entry.bytes());
  install(std::move(code), kernel);
}

void KernelSet::compile(compiler::Plan& plan) {
  if (load(plan)) return;
  MLIRContext* context = missing_.front().first[0].getContext();
  loadKernelDialects(*context);
  // The pool ends with this call, so that a forked child never waits for threads that it does not have.
  llvm::DefaultThreadPool pool(llvm::optimal_concurrency(missing_.size()));
  context->setThreadPool(pool);
  std::vector<std::string> errors(missing_.size());
  Progress progress(missing_.size(), target_.showsProgress);
  for (size_t i = 0; i < missing_.size(); ++i) {
    pool.async([&, i] {
      try {
        compileOne(missing_[i].first, *missing_[i].second);
      } catch (const std::exception& error) {
        errors[i] = error.what();
      }
      progress.advance();
    });
  }
  pool.wait();
  context->disableMultithreading();
  for (const std::string& error : errors) {
    if (!error.empty()) throw std::runtime_error(error);
  }
  for (const auto& [op, kernel] : missing_) KernelCache::get().insert(kernel);
  plan.kernelsCompiled = static_cast<int>(std::exchange(missing_, {}).size());
}

}  // namespace bide
