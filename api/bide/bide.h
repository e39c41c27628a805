// Bide for libtorch programs. Link to Bide::Bide, from find_package(Bide).
//
// Python guards PyTorch's ways to reach memory without an op, and C++ cannot. So in a scope, print or save a tensor, or
// read its const_data_ptr(), only while a bide::Eager exists, and call bide::sync() before you use CUDA's own API.
// Nor can C++ tell that another thread is in the middle of an op, so open the outermost scope while none is.
#pragma once

#include <c10/core/DeviceType.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace bide {

enum class Compile : uint8_t { Auto, Always, Never };

struct ScopeOptions {
  /// The default is CUDA if there is a GPU, and else the CPU.
  std::optional<c10::DeviceType> device;
  /// The default is BIDE_COMPILE, or else Auto.
  std::optional<Compile> compile;
  /// Also runs each compiled graph op by op, and warns of the first value that differs.
  bool check = false;
};

/// While it exists, the ops on a device are deferred in the whole process, and run as fused kernels. Scopes may nest.
class Scope {
 public:
  explicit Scope(ScopeOptions options = {});
  /// Launches what is pending. Throws if an index was out of range, unless an exception is under way.
  ~Scope() noexcept(false);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  std::optional<int64_t> number_;
  int exceptions_;
};

/// Launches what is pending. Then, while it exists, this thread's ops run eagerly.
class Eager {
 public:
  Eager();
  ~Eager();
  Eager(const Eager&) = delete;
  Eager& operator=(const Eager&) = delete;

 private:
  std::shared_ptr<void> block_;
};

/// Launches what is pending. `wait` also waits for it.
void sync(bool wait = false);

/// The counts of Python's bide.metrics(), with the sum of `fallback_ops`.
std::map<std::string, int64_t> metrics();

}  // namespace bide
