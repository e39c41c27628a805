// Plans on disk, so that a later process runs no pass at all.
#pragma once

#include "codegen/cache/disk_cache.h"

namespace bide {

class PlanCache {
 public:
  PlanCache(const compiler::Trace& trace, const compiler::Target& target);

  /// Nothing unless the plan and all its kernels are there.
  std::optional<compiler::Plan> read() const;
  void write(const compiler::Plan& plan) const;

 private:
  const compiler::Target& target_;
  DiskCache disk_;
  std::string key_;
};

}  // namespace bide
