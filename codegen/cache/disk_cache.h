// Kernels and plans that outlive the process. Whatever is wrong with an entry or the folder costs a compile and no
// more.
#pragma once

#include <optional>

#include "codegen/interface.h"

namespace bide {

class DiskCache {
 public:
  /// Does nothing if the target names no folder, or one that other users could write code into.
  explicit DiskCache(const compiler::Target& target);

  std::optional<std::string> read(const std::string& key) const;
  void write(const std::string& key, const std::string& value) const;
  /// Drops the entries that were used longest ago, if there are too many.
  void prune() const;

 private:
  std::string pathOf(const std::string& name) const;

  std::string folder_;
};

}  // namespace bide
