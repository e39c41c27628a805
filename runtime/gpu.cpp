#include "runtime/gpu.h"

#include <absl/container/flat_hash_map.h>

#include <unistd.h>

#include <array>
#include <filesystem>
#include <mutex>

#include "runtime/shared_library.h"

namespace bide::gpu {
namespace {

using Handle = void*;

/// CUdevice_attribute.
enum Attribute : uint8_t { kProcessors = 16, kThreadsPerProcessor = 39, kMajor = 75, kMinor = 76 };
/// CUjit_option.
enum JitOption : int { kErrorLog = 5, kErrorLogBytes = 6 };  // NOLINT(performance-enum-size): the driver's size.

/// CUlaunchAttribute, for a kernel that may start before the one ahead of it has ended.
struct Overlap {
  int64_t attribute = 6;
  std::array<int64_t, 8> value{1};
};

/// CUlaunchConfig.
struct LaunchShape {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned sharedBytes = 0;
  Handle stream;
  const Overlap* attributes;
  unsigned attributeCount;
};

void* driverLibrary() {
  static void* const kLibrary = dlopen("libcuda.so.1", RTLD_NOW);
  return kLibrary;
}

template <typename... Args>
class DriverCall : public LibraryFunction<Args...> {
 public:
  explicit DriverCall(const char* name) : LibraryFunction<Args...>(driverLibrary(), name) {}

  void operator()(Args... args) const {
    int status = this->attempt(args...);
    if (status == 0) return;
    const char* text = "unknown error";
    DriverCall<int, const char**>("cuGetErrorString").attempt(status, &text);
    TORCH_CHECK(false, "CUDA error: ", text, " (in ", this->name_, ")");
  }
};

struct Driver {
  DriverCall<int*, int, int> attribute{"cuDeviceGetAttribute"};
  DriverCall<size_t*, int> totalMemory{"cuDeviceTotalMem_v2"};
  DriverCall<Handle*, int> primaryContext{"cuDevicePrimaryCtxRetain"};
  DriverCall<Handle> setContext{"cuCtxSetCurrent"};
  DriverCall<Handle> pushContext{"cuCtxPushCurrent_v2"};
  DriverCall<Handle*> popContext{"cuCtxPopCurrent_v2"};
  DriverCall<> synchronize{"cuCtxSynchronize"};
  DriverCall<Handle*, const void*, unsigned, JitOption*, void**> loadModule{"cuModuleLoadDataEx"};
  DriverCall<Handle> unloadModule{"cuModuleUnload"};
  DriverCall<Handle*, Handle, const char*> getFunction{"cuModuleGetFunction"};
  DriverCall<const LaunchShape*, Handle, void**, void**> launch{"cuLaunchKernelEx"};
  DriverCall<void*, const void*, size_t, Handle> copy{"cuMemcpyDtoDAsync_v2"};
};

const Driver& driver() {
  static const Driver kDriver;
  return kDriver;
}

Handle contextOf(c10::DeviceIndex device) {
  static std::array<std::atomic<Handle>, std::numeric_limits<c10::DeviceIndex>::max()> contexts;
  Handle context = contexts.at(device);
  if (context == nullptr) {
    driver().primaryContext(&context, device);
    contexts.at(device) = context;
  }
  return context;
}

}  // namespace

struct Function {
  Function(const compiler::Kernel& kernel, c10::DeviceIndex device)
      : context(contextOf(device)), waitsItself(kernel.ptx.find("griddepcontrol.wait") != std::string::npos) {
    driver().setContext(context);
    std::array<char, 1024> log{};
    std::array options{kErrorLog, kErrorLogBytes};
    std::array values{static_cast<void*>(log.data()), std::bit_cast<void*>(log.size() - 1)};
    auto load = [&](const std::string& code) {
      return driver().loadModule.attempt(&module, code.c_str(), options.size(), options.data(), values.data());
    };
    int status = !kernel.cubin.empty() && load(kernel.cubin) == 0 ? 0 : load(kernel.ptx);
    TORCH_CHECK(status == 0, "the CUDA driver refused ", kernel.name, " with error ", status, ": ", log.data());
    driver().getFunction(&handle, module, kernel.name.c_str());
  }

  ~Function() {
    // Errors mean that the context is gone, and the module with it.
    if (driver().pushContext.attempt(context) != 0) return;
    driver().synchronize.attempt();
    driver().unloadModule.attempt(module);
    driver().popContext.attempt(&context);
  }

  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;

  Handle context;
  /// For the kernel before it, so that it can be launched early.
  bool waitsItself;
  Handle module = nullptr;
  Handle handle = nullptr;
};

std::string findPtxas() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&c10::DeviceTypeName), &library) == 0) return {};
  std::filesystem::path torch = std::filesystem::path(library.dli_fname).parent_path() / "..";
  for (const char* place : {"bin/ptxas", "../triton/backends/nvidia/bin/ptxas"}) {
    if (access((torch / place).c_str(), X_OK) == 0) return torch / place;
  }
  return {};
}

compiler::Target describe(c10::DeviceIndex device) {
  auto read = [&](Attribute attribute) {
    int value = 0;
    driver().attribute(&value, attribute, device);
    return value;
  };
  return {.kind = compiler::Target::Kind::Cuda,
          .architecture = (read(kMajor) * 10) + read(kMinor),
          .processors = read(kProcessors),
          .threadsPerProcessor = read(kThreadsPerProcessor),
          .ptxas = findPtxas()};
}

int64_t totalMemory(c10::DeviceIndex device) {
  size_t bytes = 0;
  driver().totalMemory(&bytes, device);
  return static_cast<int64_t>(bytes);
}

std::vector<std::shared_ptr<Function>> load(std::span<const compiler::Kernel* const> kernels, c10::DeviceIndex device) {
  using Loaded = absl::flat_hash_map<std::pair<std::string, c10::DeviceIndex>, std::weak_ptr<Function>>;
  static std::mutex mutex;
  static auto* const kLoaded = new Loaded;
  std::scoped_lock lock(mutex);

  absl::erase_if(*kLoaded, [](const auto& entry) { return entry.second.expired(); });
  std::vector<std::shared_ptr<Function>> result;
  for (const compiler::Kernel* kernel : kernels) {
    std::weak_ptr<Function>& known = (*kLoaded)[{kernel->name, device}];
    result.push_back(known.lock());
    if (!result.back()) known = result.back() = std::make_shared<Function>(*kernel, device);
  }
  return result;
}

Queue::Queue(c10::Stream stream) : stream_(stream.native_handle()), device_(stream.device_index()) {
  driver().setContext(contextOf(stream.device_index()));
}

void Queue::launch(const Function& function, int64_t blocks, int count, int threads, void* parameters) const {
  static constexpr Overlap kOverlap;
  LaunchShape shape{.grid = {static_cast<unsigned>(blocks), static_cast<unsigned>(count), 1},
                    .block = {static_cast<unsigned>(threads), 1, 1},
                    .stream = stream_,
                    .attributes = &kOverlap,
                    .attributeCount = function.waitsItself ? 1U : 0U};
  driver().launch(&shape, function.handle, &parameters, nullptr);
}

void Queue::copy(void* to, const void* from, int64_t bytes) const { driver().copy(to, from, bytes, stream_); }

}  // namespace bide::gpu
