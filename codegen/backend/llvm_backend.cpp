#include "codegen/backend/llvm_backend.h"

#include "codegen/backend/packed_rounding.h"
#include "codegen/emitters/gpu/gpu_function.h"
#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/ExecutionEngine/Orc/JITTargetMachineBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/Linker/Linker.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"
#include "mlir/Target/LLVMIR/Export.h"

#ifdef BIDE_LIBDEVICE
asm(".pushsection .rodata\n.balign 16\nbideLibdeviceBegin: .incbin \"" BIDE_LIBDEVICE
    "\"\nbideLibdeviceEnd:\n.popsection");
#else
asm(".pushsection .rodata\nbideLibdeviceBegin:\nbideLibdeviceEnd:\n.popsection");
#endif
extern "C" __attribute__((visibility("hidden"))) const char bideLibdeviceBegin[], bideLibdeviceEnd[];

namespace bide {
namespace {

using compiler::Target;

// The emitters have vectorized and unrolled already, so a short pipeline does as well as -O3, in far less time.
constexpr llvm::StringLiteral kCleanUp =
    "function(sroa,early-cse,simplifycfg,instcombine<no-verify-fixpoint>,loop-mssa(loop-rotate,licm),early-cse,"
    "simplifycfg,adce)";

llvm::StringRef libdevice() {
  return {bideLibdeviceBegin,
          reinterpret_cast<uintptr_t>(bideLibdeviceEnd) - reinterpret_cast<uintptr_t>(bideLibdeviceBegin)};
}

std::unique_ptr<llvm::TargetMachine> createMachine(const Target& target, bool onlyForSm90) {
  initializeTargets();
  llvm::TargetOptions options;
  // Eager rounds after each op, so products and sums fuse only where a rule asks for it.
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  if (target.kind == Target::Kind::Cuda) {
    llvm::Triple triple("nvptx64-nvidia-cuda");
    std::string error;
    const llvm::Target* nvptx = llvm::TargetRegistry::lookupTarget(triple, error);
    if (nvptx == nullptr) throw std::runtime_error(error);
    // The driver compiles PTX for later architectures too.
    std::string chip = "sm_" + std::to_string(std::min(target.architecture, 90)) + (onlyForSm90 ? "a" : "");
    return std::unique_ptr<llvm::TargetMachine>(nvptx->createTargetMachine(triple, chip, "+ptx81", options, {}));
  }
  llvm::orc::JITTargetMachineBuilder host = unwrap(llvm::orc::JITTargetMachineBuilder::detectHost());
  // Their conversions to bfloat16 flush denormals to zero.
  host.addFeatures({"-avx512bf16", "-avxneconvert"});
  host.setOptions(options).setRelocationModel(llvm::Reloc::PIC_).setCodeModel(llvm::CodeModel::Small);
  return unwrap(host.createTargetMachine());
}

void linkLibdevice(llvm::Module& module) {
  if (llvm::none_of(module, [](llvm::Function& function) { return function.getName().starts_with("__nv_"); })) return;
  if (libdevice().empty())
    throw std::runtime_error("Bide was built without the CUDA toolkit, whose math library this kernel needs");
  std::unique_ptr<llvm::Module> library =
      unwrap(llvm::getLazyBitcodeModule({libdevice(), "libdevice"}, module.getContext()));
  library->setTargetTriple(module.getTargetTriple());
  library->setDataLayout(module.getDataLayout());
  if (llvm::Linker::linkModules(module, std::move(library), llvm::Linker::LinkOnlyNeeded)) {
    throw std::runtime_error("cannot link libdevice");
  }
  for (llvm::Function& function : module) {
    if (!function.isDeclaration() && function.getName().starts_with("__"))
      function.setLinkage(llvm::GlobalValue::InternalLinkage);
  }
}

void prepareForHost(llvm::Module& module) {
  for (llvm::Function& function : module) {
    for (llvm::Instruction& instruction : llvm::instructions(function)) {
      auto* call = llvm::dyn_cast<llvm::CallInst>(&instruction);
      if (call == nullptr || !call->isInlineAsm()) continue;
      // The assembly is empty, and may leave its loop.
      call->setDoesNotAccessMemory();
      call->setDoesNotThrow();
      call->addFnAttr(llvm::Attribute::WillReturn);
    }
    function.addFnAttr(llvm::Attribute::NoUnwind);
    if (function.isDeclaration()) {
      // Math functions, as opposed to the simulator's.
      if (!function.isIntrinsic() && function.getReturnType()->isFPOrFPVectorTy()) {
        function.setDoesNotAccessMemory();
        function.setWillReturn();
      }
      continue;
    }
    function.addFnAttr("min-legal-vector-width", std::to_string(8 * hostVectorBytes()));
    function.addFnAttr("prefer-vector-width", std::to_string(8 * hostVectorBytes()));
  }
}

void optimize(llvm::Module& module, llvm::TargetMachine& machine, llvm::StringRef pipeline) {
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager components;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);
  llvm::ModulePassManager passes;
  llvm::cantFail(builder.parsePassPipeline(passes, pipeline));
  passes.run(module, modules);
}

}  // namespace

int64_t hostVectorBytes() {
  static const int64_t kBytes = [] {
    llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
    if (features.lookup("avx512bw") && features.lookup("avx512dq")) return 64;
    return features.lookup("avx2") ? 32 : 16;
  }();
  return kBytes;
}

void initializeTargets() {
  [[maybe_unused]] static const bool kDone = [] {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    llvm::InitializeNativeTargetAsmParser();
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    return true;
  }();
}

std::string runBackend(mlir::ModuleOp module, const Target& target, BackendOutput output) {
  llvm::LLVMContext context;
  std::unique_ptr<llvm::TargetMachine> machine = createMachine(target, module->hasAttr(kSm90OnlyAttr));
  std::unique_ptr<llvm::Module> translated = mlir::translateModuleToLLVMIR(module, context, "bide");
  if (!translated) throw std::runtime_error("cannot translate a kernel to LLVM IR");
  translated->setTargetTriple(machine->getTargetTriple());
  translated->setDataLayout(machine->createDataLayout());
  bool cuda = target.kind == Target::Kind::Cuda;
  if (cuda) {
    linkLibdevice(*translated);
  } else {
    prepareForHost(*translated);
  }
  optimize(*translated, *machine,
           cuda ? ("nvvm-reflect,function(simplifycfg),always-inline,globaldce," + kCleanUp).str() : kCleanUp.str());
  if (cuda && target.architecture >= 80) {
    roundInPairs(*translated);
    optimize(*translated, *machine, "function(early-cse,adce)");
  }

  llvm::SmallString<0> bytes;
  llvm::raw_svector_ostream stream(bytes);
  if (output == BackendOutput::LlvmText) {
    stream << *translated;
  } else {
    llvm::legacy::PassManager passes;
    machine->addPassesToEmitFile(passes, stream, nullptr,
                                 cuda ? llvm::CodeGenFileType::AssemblyFile : llvm::CodeGenFileType::ObjectFile);
    passes.run(*translated);
  }
  return std::string(bytes);
}

bool compiler::supportsCuda() { return !libdevice().empty(); }

}  // namespace bide
