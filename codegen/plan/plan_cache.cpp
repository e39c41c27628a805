#include "codegen/plan/plan_cache.h"

#include "codegen/cache/archive.h"
#include "codegen/plan/kernel_set.h"

namespace bide {

using compiler::Plan;

PlanCache::PlanCache(const compiler::Trace& trace, const compiler::Target& target) : target_(target), disk_(target) {
  Archive key;
  key.write(target.kind, target.architecture, target.smCount, target.threadsPerSm, target.memoryBytes, target.matmuls,
            target.allowsWgmma, trace);
  key_ = key.bytes();
}

std::optional<Plan> PlanCache::read() const {
  std::optional<std::string> entry = disk_.read(key_);
  if (!entry) return std::nullopt;
  Plan plan{.fromDisk = true};
  Archive(std::move(*entry)).read(plan);
  KernelSet kernels(target_);
  for (Plan::Step& step : plan.steps) {
    if (auto* launch = std::get_if<Plan::Launch>(&step.action))
      launch->kernel = kernels.add({}, launch->kernel->name, launch->kernel->batch);
  }
  if (!kernels.load(plan)) return std::nullopt;
  return plan;
}

void PlanCache::write(const Plan& plan) const {
  Archive entry;
  entry.write(plan);
  disk_.write(key_, entry.bytes());
  disk_.prune();
}

}  // namespace bide
