#include "runtime/cuda/driver.h"

#include <absl/container/flat_hash_map.h>

#include <array>
#include <mutex>

#include "runtime/cuda/driver_internals.h"
#include "runtime/cuda/shared_library.h"

namespace bide::gpu {
namespace {

struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  BIDE_IMPORT(library, cuGetErrorString);
  BIDE_IMPORT(library, cuDeviceGetAttribute);
  BIDE_IMPORT(library, cuDeviceTotalMem);
  BIDE_IMPORT(library, cuDevicePrimaryCtxRetain);
  BIDE_IMPORT(library, cuCtxGetCurrent);
  BIDE_IMPORT(library, cuCtxGetDevice);
  BIDE_IMPORT(library, cuCtxSetCurrent);
  BIDE_IMPORT(library, cuCtxPushCurrent);
  BIDE_IMPORT(library, cuCtxPopCurrent);
  BIDE_IMPORT(library, cuCtxSynchronize);
  BIDE_IMPORT(library, cuStreamSynchronize);
  BIDE_IMPORT(library, cuModuleLoadDataEx);
  BIDE_IMPORT(library, cuModuleUnload);
  BIDE_IMPORT(library, cuModuleGetFunction);
  BIDE_IMPORT(library, cuFuncSetAttribute);
  BIDE_IMPORT(library, cuTensorMapEncodeTiled);
  BIDE_IMPORT(library, cuLaunchKernelEx);
  BIDE_IMPORT(library, cuMemcpyDtoDAsync);
};

const Driver& driver() {
  static const Driver kDriver;
  return kDriver;
}

void enterContext(c10::DeviceIndex device) {
  check(driver().cuCtxSetCurrent(contextOf(device)), "enter the device's context");
}

}  // namespace

void* driverLibrary() { return driver().library; }

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString(status, &text);
  TORCH_CHECK(false, "CUDA error: ", text != nullptr ? text : "unknown error", " (when bide tried to ", action, ")");
}

CUcontext contextOf(c10::DeviceIndex device) {
  static std::array<std::atomic<CUcontext>, std::numeric_limits<c10::DeviceIndex>::max()> contexts;
  CUcontext context = contexts.at(device);
  if (context == nullptr) {
    check(driver().cuDevicePrimaryCtxRetain(&context, device), "get the device's context");
    contexts.at(device) = context;
  }
  return context;
}

struct Function {
  Function(const compiler::Kernel& kernel, c10::DeviceIndex device)
      : context(contextOf(device)),
        waitsForPredecessor(kernel.waitsForPredecessor),
        sharedBytes(kernel.sharedBytes),
        tensorMaps(kernel.tensorMaps) {
    enterContext(device);
    std::array<char, 1024> log{};
    std::array options{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    std::array values{static_cast<void*>(log.data()), std::bit_cast<void*>(log.size() - 1)};
    auto load = [&](const std::string& code) {
      return driver().cuModuleLoadDataEx(&module, code.c_str(), options.size(), options.data(), values.data());
    };
    CUresult status = !kernel.cubin.empty() && load(kernel.cubin) == CUDA_SUCCESS ? CUDA_SUCCESS : load(kernel.ptx);
    TORCH_CHECK(status == CUDA_SUCCESS, "the CUDA driver refused ", kernel.name, " with error ", status, ": ",
                log.data());
    check(driver().cuModuleGetFunction(&handle, module, kernel.name.c_str()), "find a kernel");
    if (sharedBytes == 0) return;
    check(driver().cuFuncSetAttribute(handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, sharedBytes),
          "give a kernel its shared memory");
  }

  ~Function() {
    // Errors mean that the context is gone, and the module with it.
    if (driver().cuCtxPushCurrent(context) != CUDA_SUCCESS) return;
    driver().cuCtxSynchronize();
    driver().cuModuleUnload(module);
    driver().cuCtxPopCurrent(&context);
  }

  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;

  CUcontext context;
  bool waitsForPredecessor;
  int sharedBytes;
  std::vector<compiler::TensorMap> tensorMaps;
  CUmodule module = nullptr;
  CUfunction handle = nullptr;
};

CUfunction handleOf(const Function& function) { return function.handle; }

Parameters::Parameters(const Function& function, const void* words)
    : pointers_{const_cast<void*>(words), descriptors_.data()} {
  for (size_t i = 0; i < function.tensorMaps.size(); ++i) {
    const compiler::TensorMap& map = function.tensorMaps[i];
    CUtensorMapDataType dtype = CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    if (map.dtype == compiler::DType::Float16) dtype = CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    if (map.dtype == compiler::DType::BFloat16) dtype = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    auto* start = std::bit_cast<void*>(static_cast<const int64_t*>(words)[map.word] + map.offsetBytes);
    auto sizes = std::bit_cast<std::array<cuuint64_t, 3>>(map.sizes);
    auto strides = std::bit_cast<std::array<cuuint64_t, 2>>(map.strideBytes);
    std::array box{static_cast<cuuint32_t>(map.box[0]), static_cast<cuuint32_t>(map.box[1]), cuuint32_t{1}};
    std::array<cuuint32_t, 3> steps{1, 1, 1};
    check(driver().cuTensorMapEncodeTiled(&descriptors_.at(i), dtype, sizes.size(), start, sizes.data(), strides.data(),
                                          box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe a matrix");
  }
}

compiler::Target describe(c10::DeviceIndex device) {
  auto read = [&](CUdevice_attribute attribute) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, attribute, device), "describe the device");
    return value;
  };
  return {.kind = compiler::Target::Kind::Cuda,
          .architecture = (read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10) +
                          read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .smCount = read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .threadsPerSm = read(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
          .ptxas = findPtxas()};
}

int64_t totalMemory(c10::DeviceIndex device) {
  static std::array<std::atomic<size_t>, std::numeric_limits<c10::DeviceIndex>::max()> known;
  size_t bytes = known.at(device);
  if (bytes == 0) {
    check(driver().cuDeviceTotalMem(&bytes, device), "measure the device's memory");
    known.at(device) = bytes;
  }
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

bool isInPrimaryContext() {
  constinit thread_local CUcontext primary = nullptr;
  CUcontext current = nullptr;
  if (driver().cuCtxGetCurrent(&current) != CUDA_SUCCESS || current == nullptr || current == primary) return true;
  CUdevice device = 0;
  check(driver().cuCtxGetDevice(&device), "find the context's device");
  primary = contextOf(static_cast<c10::DeviceIndex>(device));
  return current == primary;
}

PrimaryContextGuard::PrimaryContextGuard(c10::Stream stream) {
  if (stream.device_type() != c10::kCUDA || isInPrimaryContext()) return;
  check(driver().cuCtxPushCurrent(contextOf(stream.device_index())), "enter the device's context");
  switchedFor_ = stream;
}

PrimaryContextGuard::~PrimaryContextGuard() {
  if (!switchedFor_) return;
  // The event by which the user's context waited for this stream came before the work that was pending.
  driver().cuStreamSynchronize(static_cast<CUstream>(switchedFor_->native_handle()));
  CUcontext primary = nullptr;
  driver().cuCtxPopCurrent(&primary);
}

Queue::Queue(c10::Stream stream) : stream_(stream.native_handle()), device_(stream.device_index()) {
  enterContext(device_);
}

void Queue::launch(const Function& function, int64_t blocks, int count, int threads, void* parameters,
                   bool mayOverlap) const {
  CUlaunchAttribute overlap{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{.gridDimX = static_cast<unsigned>(blocks),
                        .gridDimY = static_cast<unsigned>(count),
                        .gridDimZ = 1,
                        .blockDimX = static_cast<unsigned>(threads),
                        .blockDimY = 1,
                        .blockDimZ = 1,
                        .sharedMemBytes = static_cast<unsigned>(function.sharedBytes),
                        .hStream = static_cast<CUstream>(stream_),
                        .attrs = &overlap,
                        .numAttrs = mayOverlap && function.waitsForPredecessor ? 1U : 0U};
  check(driver().cuLaunchKernelEx(&config, function.handle, Parameters(function, parameters).data(), nullptr),
        "launch a kernel");
}

void Queue::copy(void* to, const void* from, int64_t bytes) const {
  check(driver().cuMemcpyDtoDAsync(std::bit_cast<CUdeviceptr>(to), std::bit_cast<CUdeviceptr>(from), bytes,
                                   static_cast<CUstream>(stream_)),
        "copy a buffer");
}

}  // namespace bide::gpu
