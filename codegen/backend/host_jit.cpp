#include "codegen/backend/host_jit.h"

#include <dlfcn.h>

#include <bit>
#include <cmath>

#include "codegen/backend/llvm_backend.h"
#include "codegen/backend/simulated_tensor_cores.h"
#include "llvm/ExecutionEngine/Orc/AbsoluteSymbols.h"
#include "llvm/ExecutionEngine/Orc/ExecutionUtils.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"

namespace bide {
namespace {

namespace orc = llvm::orc;

constexpr const char* kVectorMath = "libmvec.so.1";

/// LLVM calls this where it moves bfloat16 values as float32, and libgcc before 13 lacks it.
/// The result goes in the low bits of a vector register.
float truncateToBFloat16(float value) {
  auto bits = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>(std::isnan(value) ? 0x7FC0U : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

orc::LLJIT& jit() {
  // Never destroyed: kernels may outlive static destructors.
  static orc::LLJIT* const kJit = [] {
    initializeTargets();
    std::unique_ptr<orc::LLJIT> created =
        unwrap(orc::LLJITBuilder().setPlatformSetUp(orc::setUpInactivePlatform).create());
    orc::JITDylib& shared = created->getMainJITDylib();
    for (const char* library : {"libm.so.6", "libgcc_s.so.1", kVectorMath}) {
      auto generator = orc::DynamicLibrarySearchGenerator::Load(library, '\0');
      if (generator)
        shared.addGenerator(std::move(*generator));
      else
        llvm::consumeError(generator.takeError());
    }
    orc::SymbolMap own;
    auto define = [&](llvm::StringRef name, auto* address) {
      own[created->mangleAndIntern(name)] = {orc::ExecutorAddr::fromPtr(address), llvm::JITSymbolFlags::Exported};
    };
    for (auto [name, address] : simulator::entryPoints()) define(name, address);
    for (auto [name, address] : simulator::tensorCoreEntryPoints()) define(name, address);
    define("__truncsfbf2", truncateToBFloat16);
    llvm::cantFail(shared.define(orc::absoluteSymbols(own)));
    return created.release();
  }();
  return *kJit;
}

}  // namespace

bool hostHasSymbol(const std::string& name) {
  static void* const kLibrary = dlopen(kVectorMath, RTLD_NOW);
  return kLibrary != nullptr && dlsym(kLibrary, name.c_str()) != nullptr;
}

void loadObject(const std::string& object, compiler::Kernel& kernel) {
  // A library of its own lets the same kernel be loaded again while an evicted copy is still in use.
  static std::atomic<uint64_t> next = 0;
  orc::JITDylib& library = jit().getExecutionSession().createBareJITDylib(std::to_string(next++));
  kernel.code = std::shared_ptr<void>(
      &library, [](orc::JITDylib* loaded) { llvm::consumeError(jit().getExecutionSession().removeJITDylib(*loaded)); });
  library.addToLinkOrder(jit().getMainJITDylib());
  if (llvm::Error error = jit().addObjectFile(library, llvm::MemoryBuffer::getMemBufferCopy(object))) {
    throw std::runtime_error(llvm::toString(std::move(error)));
  }
  kernel.function = unwrap(jit().lookup(library, kernel.name)).toPtr<compiler::Kernel::HostFunction>();
}

}  // namespace bide
