#include "tracer/scope.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/base/host_pool.h"
#include "tracer/cache/background_compile.h"
#include "tracer/dispatch/registration.h"
#include "tracer/record/tracer.h"
#include "tracer/support/older_ops.h"

namespace bide {
namespace {

/// Comes before the number of any other scope.
constexpr int64_t kStanding = 0;

struct Scopes {
  std::map<int64_t, Settings> open;
  int64_t opened = 0;
  int suspensions = 0;
  /// The device whose ops are deferred, and whether only those of the `bide` device are.
  std::optional<std::pair<c10::DeviceType, bool>> deferred;

  void apply() BIDE_NEEDS_LOCK {
    const Settings* settings = open.empty() || suspensions > 0 ? nullptr : &open.rbegin()->second;
    auto wanted =
        settings != nullptr ? std::optional(std::pair(settings->device, settings->forBideDevice)) : std::nullopt;
    auto switchOver = [&]() BIDE_NEEDS_LOCK {
      Tracer::get().configure(settings);
      if (opened != 0) setIntercepting(settings != nullptr ? std::optional(settings->device) : std::nullopt);
      useHostPool(settings != nullptr && settings->device == c10::kCPU);
    };
    if (std::exchange(deferred, wanted) == wanted || !wanted) return switchOver();
    Tracer::get().materializeAll({"a scope opened or closed"});
    // No thread may begin an op between the two.
    frontend().exclusively([&]() BIDE_NEEDS_LOCK {
      noteOlderOps();
      switchOver();
    });
  }
};

/// The number of every scope that only replays. Such a scope is not among the open ones.
constexpr int64_t kOnlyReplays = INT64_MIN;

/// An eager kernel that a flush has called may be the user's Python, whose tensors are never pending.
bool isInsideFlush() { return threadMode() == ThreadMode::Bypass; }

Scopes& scopes() BIDE_NEEDS_LOCK {
  static auto* const kInstance = new Scopes;
  return *kInstance;
}

}  // namespace

int64_t openScope(Settings settings) {
  TracerLock lock;
  if (settings.onlyReplays) {
    bool isIdle = scopes().open.empty() && scopes().suspensions == 0 && scopes().opened != 0;
    if (isIdle && settings.runsGpuKernels()) {
      settings.scope = ++scopes().opened;
      Tracer::get().configure(&settings);
    }
    return kOnlyReplays;
  }
  settings.scope = ++scopes().opened;
  int64_t number = settings.standing ? kStanding : settings.scope;
  scopes().open.emplace(number, std::move(settings));
  scopes().apply();
  return number;
}

void closeScope(int64_t scope) {
  TracerLock lock;
  if (scope != kOnlyReplays && scopes().open.erase(scope) == 0) return;
  scopes().apply();
  if (scopes().suspensions > 0) return;
  // Outside a scope, nothing would notice a poisoned tensor being read.
  Tracer::get().raiseErrors(/*wait=*/true);
  if (scopes().open.empty()) Tracer::get().abandonErrors();
}

bool inScope() {
  TracerLock lock;
  return scopes().open.size() > scopes().open.count(kStanding);
}

bool lastRanOnGpu() {
  TracerLock lock;
  return Tracer::get().stream().device_type() != c10::kCPU;
}

bool isDeferring() { return Tracer::defersAnything(); }

Policy skipsPython() {
  return Tracer::defersAnything() && threadMode() == ThreadMode::Record ? Tracer::skipsPython() : Policy::Never;
}

int64_t opsRecordedInAll() {
  TracerLock lock;
  return Tracer::get().position();
}

void sync(bool wait, const char* reason) {
  if (isInsideFlush()) return;
  std::optional<c10::Stream> stream;
  {
    TracerLock lock;
    if (scopes().suspensions > 0) return;
    Tracer::get().materializeAll({reason});
    Tracer::get().settleStreams();
    Tracer::get().raiseErrors();
    stream = Tracer::get().stream();
  }
  if (!wait) return;
  if (stream->device_type() != c10::kCPU) {
    std::optional<TimedEvent> event;
    if (isDeferring()) event.emplace(EventKind::Wait, reason);
    stream->synchronize();
  }
  TracerLock lock;
  Tracer::get().raiseErrors(/*wait=*/true);
}

void forgetGraphs() {
  TracerLock lock;
  Tracer::get().forgetLearned();
}

void awaitCompiles() { BackgroundCompile::awaitAll(); }

void setSuspended(bool suspended) {
  TracerLock lock;
  if (suspended && scopes().suspensions == 0) {
    // Once a capture has begun, it is too late to wait for checks.
    Tracer::get().materializeAll({"a capture or a memory pool began"});
    Tracer::get().raiseErrors(/*wait=*/true);
  }
  scopes().suspensions = std::max(scopes().suspensions + (suspended ? 1 : -1), 0);
  scopes().apply();
}

void launchCollectives() {
  if (isInsideFlush()) return;
  TracerLock lock;
  Tracer::get().launchCollectives({"other ranks were waiting for a step's collectives"});
}

void setCoalescing(bool isCoalescing) {
  TracerLock lock;
  Tracer::get().collectives().setCoalescing(isCoalescing);
}

std::optional<int64_t> postponeEvent(c10::Stream stream) {
  if (isInsideFlush()) return std::nullopt;
  TracerLock lock;
  return Tracer::get().postponeEvent(stream);
}

bool followPendingOps(c10::Stream stream, int64_t position) {
  TracerLock lock;
  return Tracer::get().followPendingOps(stream, position);
}

void beforeStreamChange() {
  if (isInsideFlush()) return;
  TracerLock lock;
  Tracer::get().settleStreams();
}

void raiseOwnErrors(const char* reason) {
  if (isInsideFlush()) return;
  TracerLock lock;
  if (Tracer::get().hasPendingOpsOfThread()) Tracer::get().materializeAll({reason});
  Tracer::get().raiseErrors(/*wait=*/true);
}

std::optional<PendingWork> describePendingWork() {
  if (!mayDefer(c10::kCPU) && !mayDefer(c10::kCUDA)) return std::nullopt;
  TracerLock lock;
  Tracer& tracer = Tracer::get();
  return PendingWork{tracer.position(), tracer.unprovenBytes(), tracer.stream().device()};
}

void materialize(c10::TensorImpl& tensor, bool keepsPointer, const char* reason) {
  if (tensor.has_storage()) return materialize(*tensor.unsafe_storage().unsafeGetStorageImpl(), keepsPointer, reason);
  if (isInsideFlush()) return;
  TracerLock lock;
  Tracer::get().materializeAll({reason});
  Tracer::get().raiseErrors();
}

void materialize(c10::StorageImpl& storage, bool keepsPointer, const char* reason) {
  if (isInsideFlush()) return;
  TracerLock lock;
  if (isPrivateFile(storage)) Tracer::get().materializeAll({reason});
  Tracer::get().noteRead();
  if (LazyStorage* buffer = LazyStorage::of(storage)) Tracer::get().materialize(*buffer, {reason});
  if (storage.device_type() != c10::kCPU) Tracer::get().noteUnseenWork();
  Tracer::get().beforeRead(storage);
  if (keepsPointer) markAsExternallyAliased(storage);
}

bool resizeLazily(c10::StorageImpl& storage, int64_t bytes) {
  if (!mayDefer(storage.device_type())) return false;
  TracerLock lock;
  return Tracer::get().resizeLazily(storage, bytes);
}

void noteOwned(const at::Tensor& tensor) {
  if (isInsideFlush()) return;
  TracerLock lock;
  markAsOwned(storageOf(tensor));
}

void noteLent(const at::Tensor& borrower) {
  if (isInsideFlush() || !borrower.has_storage()) return;
  TracerLock lock;
  markAsLent(borrower);
}

void notePrivateFile(c10::StorageImpl& storage) {
  TracerLock lock;
  markAsPrivateFile(storage);
}

void beforeFork() {
  TracerLock::lock();
  Tracer::get().materializeAll({"the process forked"});
  BackgroundCompile::awaitAll();
}

void afterFork(bool inChild) {
  if (inChild) {
    scopes().open.clear();
    scopes().apply();
  }
  TracerLock::unlock();
}

bool supportsCuda() { return compiler::supportsCuda(); }

}  // namespace bide
