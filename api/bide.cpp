#include "api/bide/bide.h"

#include <pthread.h>

#include "tracer/scope.h"

namespace bide {
namespace {

c10::DeviceType chooseDevice(std::optional<c10::DeviceType> wanted) {
  bool hasGpu = supportsCuda() && at::hasCUDA();
  c10::DeviceType device = wanted.value_or(hasGpu ? c10::kCUDA : c10::kCPU);
  TORCH_CHECK_VALUE(device == c10::kCPU || device == c10::kCUDA, "bide::Scope defers ops on the CPU or CUDA, not on ",
                    device);
  TORCH_CHECK(device == c10::kCPU || hasGpu,
              "a bide::Scope on CUDA needs a GPU, and a Bide that was built with the CUDA toolkit");
  return device;
}

}  // namespace

Scope::Scope(ScopeOptions options) : exceptions_(std::uncaught_exceptions()) {
  std::optional<Policy> policy;
  if (options.compile) policy = static_cast<Policy>(*options.compile);
  std::optional<Settings> settings = settingsFromEnvironment(chooseDevice(options.device), policy);
  if (!settings) return;
  settings->check = options.check;
  // Python has hooks of its own, which must not run twice.
  static const bool kGuardsForks =
      frontend().guardsForks || pthread_atfork(beforeFork, [] { afterFork(false); }, [] { afterFork(true); }) == 0;
  TORCH_CHECK(kGuardsForks, "bide could not register its handlers for fork()");
  number_ = openScope(std::move(*settings));
}

Scope::~Scope() noexcept(false) {
  try {
    if (number_) closeScope(*number_);
  } catch (const std::exception&) {
    if (std::uncaught_exceptions() == exceptions_) throw;
  }
}

Eager::Eager() {
  sync(false, "a bide::Eager was made");
  block_ = std::make_shared<EagerBlock>();
}

Eager::~Eager() = default;

void sync(bool wait) { sync(wait, "bide::sync() was called"); }

std::map<std::string, int64_t> metrics() {
  Metrics all = readMetrics();
  int64_t& fallbacks = all.totals["fallback_ops"];
  for (const auto& [op, count] : all.fallbacks) fallbacks += count;
  return all.totals;
}

}  // namespace bide
