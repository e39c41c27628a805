#include "runtime/assembler.h"

#include <c10/util/ScopeExit.h>

#include <array>

#include "runtime/shared_library.h"

namespace bide::gpu {
namespace {

using Handle = void*;

/// nvJitLinkInputType.
constexpr int kPtxInput = 2;

struct Library {
  void* self;
  LibraryFunction<Handle*, uint32_t, const char**> create{self, "nvJitLinkCreate"};
  LibraryFunction<Handle, int, const void*, size_t, const char*> add{self, "nvJitLinkAddData"};
  LibraryFunction<Handle> complete{self, "nvJitLinkComplete"};
  LibraryFunction<Handle, size_t*> size{self, "nvJitLinkGetLinkedCubinSize"};
  LibraryFunction<Handle, void*> read{self, "nvJitLinkGetLinkedCubin"};
  LibraryFunction<Handle*> destroy{self, "nvJitLinkDestroy"};
};

const Library* library() {
  static void* const kHandle = loadedLibrary({"libnvJitLink.so.13", "libnvJitLink.so.12"});
  // Early releases have these functions only under names with a version.
  static const Library* const kLibrary =
      kHandle != nullptr && dlsym(kHandle, "nvJitLinkCreate") != nullptr ? new Library{kHandle} : nullptr;
  return kLibrary;
}

}  // namespace

std::string assemble(const std::string& ptx, int architecture) {
  const Library* link = library();
  if (link == nullptr) return {};
  std::string chip = "-arch=sm_" + std::to_string(architecture);
  std::array options{chip.c_str(), "-no-cache"};
  Handle linker = nullptr;
  auto destroy = c10::make_scope_exit([&] { link->destroy.attempt(&linker); });
  size_t bytes = 0;
  if (link->create.attempt(&linker, options.size(), options.data()) != 0 ||
      link->add.attempt(linker, kPtxInput, ptx.c_str(), ptx.size() + 1, "kernel") != 0 ||
      link->complete.attempt(linker) != 0 || link->size.attempt(linker, &bytes) != 0) {
    return {};
  }
  std::string cubin(bytes, 0);
  return link->read.attempt(linker, cubin.data()) == 0 ? cubin : std::string();
}

}  // namespace bide::gpu
