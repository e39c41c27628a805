#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>

#include "runtime/cuda/driver.h"

namespace bide::gpu {

std::string findPtxas() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&c10::DeviceTypeName), &library) == 0) return {};
  std::filesystem::path torch = std::filesystem::path(library.dli_fname).parent_path() / "..";
  for (const char* place : {"bin/ptxas", "../triton/backends/nvidia/bin/ptxas"}) {
    if (access((torch / place).c_str(), X_OK) == 0) return torch / place;
  }
  return {};
}

}  // namespace bide::gpu
