// Compiled kernels that outlive the process. Whatever is wrong with an entry or the folder costs a compile and no more.
#pragma once

#include <optional>

#include "codegen/interface.h"

namespace bide {

class DiskCache {
 public:
  /// Does nothing if the target names no folder, or one that other users could write code into.
  explicit DiskCache(const compiler::Target& target);

  /// Returns the kernel's PTX or object code, and fills in its launch shape.
  std::optional<std::string> read(compiler::Kernel& kernel) const;
  void write(const compiler::Kernel& kernel, const std::string& code) const;
  /// Drops the entries that were used longest ago, if there are too many.
  void prune() const;

 private:
  std::string pathOf(const compiler::Kernel& kernel) const;

  std::string folder_;
};

}  // namespace bide
