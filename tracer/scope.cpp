#include "tracer/scope.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/base/host_pool.h"
#include "tracer/dispatch/registration.h"
#include "tracer/record/tracer.h"

namespace bide {
namespace {

/// Comes before the number of any other scope.
constexpr int64_t kStanding = 0;

struct Scopes {
  std::map<int64_t, Settings> open;
  int64_t opened = 0;
  int captures = 0;

  void apply() BIDE_NEEDS_LOCK {
    const Settings* settings = open.empty() || captures > 0 ? nullptr : &open.rbegin()->second;
    Tracer::get().configure(settings);
    if (opened != 0) setIntercepting(settings != nullptr ? std::optional(settings->device) : std::nullopt);
    useHostPool(settings != nullptr && settings->device == c10::kCPU);
  }
};

Scopes& scopes() BIDE_NEEDS_LOCK {
  static auto* const kInstance = new Scopes;
  return *kInstance;
}

}  // namespace

int64_t openScope(Settings settings) {
  TracerLock lock;
  settings.scope = ++scopes().opened;
  int64_t number = settings.standing ? kStanding : settings.scope;
  scopes().open.emplace(number, std::move(settings));
  scopes().apply();
  return number;
}

void closeScope(int64_t scope) {
  TracerLock lock;
  if (scopes().open.erase(scope) == 0) return;
  scopes().apply();
  // Outside a scope, nothing would notice a poisoned tensor being read.
  if (scopes().captures == 0) Tracer::get().errors().raiseAll();
}

bool inScope() {
  TracerLock lock;
  return scopes().open.size() > scopes().open.count(kStanding);
}

void sync(bool wait, const char* reason) {
  std::optional<c10::Stream> stream;
  {
    TracerLock lock;
    if (scopes().captures > 0) return;
    Tracer::get().materializeAll({reason});
    Tracer::get().errors().raiseFailures();
    stream = Tracer::get().stream();
  }
  if (!wait) return;
  if (stream->device_type() != c10::kCPU) stream->synchronize();
  TracerLock lock;
  Tracer::get().errors().raiseAll();
}

void forgetGraphs() {
  TracerLock lock;
  Tracer::get().forgetLearned();
}

void setCapturing(bool capturing) {
  TracerLock lock;
  scopes().captures += capturing ? 1 : -1;
  scopes().apply();
}

void materialize(c10::TensorImpl& tensor, bool keepsPointer, const char* reason) {
  if (tensor.has_storage()) return materialize(*tensor.unsafe_storage().unsafeGetStorageImpl(), keepsPointer, reason);
  TracerLock lock;
  Tracer::get().materializeAll({reason});
}

void materialize(c10::StorageImpl& storage, bool keepsPointer, const char* reason) {
  TracerLock lock;
  if (isPrivateFile(storage)) Tracer::get().materializeAll({reason});
  Tracer::get().noteRead();
  if (LazyStorage* buffer = LazyStorage::of(storage)) Tracer::get().materialize(*buffer, {reason});
  Tracer::get().errors().raiseFor(&storage);
  if (keepsPointer) markAsExternallyAliased(storage);
}

void notePrivateFile(c10::StorageImpl& storage) {
  TracerLock lock;
  markAsPrivateFile(storage);
}

void beforeFork() {
  TracerLock::lock();
  Tracer::get().materializeAll({"the process forked"});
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
