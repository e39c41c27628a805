#include "tracer/scope.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <charconv>

#include "codegen/inspect.h"
#include "runtime/host_pool.h"
#include "tracer/registration.h"
#include "tracer/tracer.h"

namespace bide {
namespace {

/// Comes before the number of any other scope.
constexpr int64_t kStanding = 0;

struct Scopes {
  std::map<int64_t, Settings> open;
  int64_t opened = 0;
  int captures = 0;

  void apply() {
    const Settings* settings = open.empty() || captures > 0 ? nullptr : &open.rbegin()->second;
    Tracer::get().configure(settings);
    if (opened != 0) setIntercepting(settings != nullptr ? std::optional(settings->device) : std::nullopt);
    useHostPool(settings != nullptr && settings->device == c10::kCPU);
  }
};

Scopes& scopes() {
  static auto* const kInstance = new Scopes;
  return *kInstance;
}

}  // namespace

int64_t openScope(Settings settings) {
  TracerLock lock;
  settings.scope = ++scopes().opened;
  int64_t place = settings.standing ? kStanding : settings.scope;
  scopes().open.emplace(place, std::move(settings));
  scopes().apply();
  return place;
}

void closeScope(int64_t scope) {
  TracerLock lock;
  if (scopes().open.erase(scope) == 0) return;
  scopes().apply();
  // Outside a scope, nothing would notice a spoiled tensor being read.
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
    Tracer::get().settleAll({reason});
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
  Tracer::get().forgetPaths("the record of earlier graphs was emptied");
}

void setCapturing(bool capturing) {
  TracerLock lock;
  scopes().captures += capturing ? 1 : -1;
  scopes().apply();
}

void makeCurrent(c10::TensorImpl& tensor, bool lends, const char* reason) {
  if (tensor.has_storage()) return makeCurrent(*tensor.unsafe_storage().unsafeGetStorageImpl(), lends, reason);
  TracerLock lock;
  Tracer::get().settleAll({reason});
}

void makeCurrent(c10::StorageImpl& storage, bool lends, const char* reason) {
  TracerLock lock;
  if (isPrivateFile(storage)) Tracer::get().settleAll({reason});
  Tracer::get().noteRead();
  if (Buffer* buffer = Buffer::of(storage)) Tracer::get().settle(*buffer, {reason});
  Tracer::get().errors().raiseFor(&storage);
  if (lends) markAsLent(storage);
}

void notePrivateFile(c10::StorageImpl& storage) {
  TracerLock lock;
  markAsPrivateFile(storage);
}

void beforeFork() {
  TracerLock::lock();
  Tracer::get().settleAll({"the process forked"});
}

void afterFork(bool inChild) {
  if (inChild) {
    scopes().open.clear();
    scopes().apply();
  }
  TracerLock::unlock();
}

bool supportsCuda() { return compiler::supportsCuda(); }

std::string inspect(const std::string& text, const std::string& name, const std::string& view,
                    const std::string& target) {
  compiler::Target machine;
  if (target != "cpu") {
    const char* end = target.data() + target.size();
    TORCH_CHECK(target.starts_with("sm_") && target.size() > 3 &&
                    std::from_chars(target.data() + 3, end, machine.architecture).ptr == end,
                "unknown target '", target, "'");
    constexpr int kOldest = 80;
    constexpr int kNewest = 121;
    TORCH_CHECK(machine.architecture >= kOldest && machine.architecture <= kNewest, "unknown target '", target,
                "': Bide generates code for sm_", kOldest, " to sm_", kNewest);
    machine.kind = compiler::Target::Kind::Cuda;
  }
  return compiler::inspect(text, name, view, machine);
}

}  // namespace bide
