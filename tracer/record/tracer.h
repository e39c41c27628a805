// Keeps the pending graph: adds ops to it, and flushes it when something needs their results.
#pragma once

#include "tracer/execute/executor.h"
#include "tracer/record/attention_lengths.h"
#include "tracer/record/backward_history.h"
#include "tracer/record/flush_policy.h"
#include "tracer/record/region_cache.h"
#include "tracer/support/event_log.h"

namespace bide {

/// There is one for the process. It owns all that is learned about the program.
class Tracer final : StorageObserver {
 public:
  enum class Verdict : uint8_t { Recorded, RunEagerly, NotWorthDeferring, NoMeta, Retry };

  static Tracer& get() BIDE_NEEDS_LOCK;

  static bool defersOn(c10::DeviceType type) {
    return deferredType_.load(std::memory_order_relaxed) == type &&
           (!forBideDevice_.load(std::memory_order_relaxed) || InDeviceOp::isActive());
  }
  /// Flushes, then takes new settings or, given none, stops deferring.
  void configure(const Settings* settings) BIDE_NEEDS_LOCK;
  const Settings& settings() const { return settings_; }

  /// If the op is recorded, `returns` gets what it returns.
  Verdict record(const OpCall& call, std::span<c10::IValue> arguments, OpMeta::Values& returns) BIDE_NEEDS_LOCK;
  void learn(std::unique_ptr<OpMeta> meta, const ShapePattern& pattern) BIDE_NEEDS_LOCK;
  OpMetaCache& metas() { return builder_.trie().metas(); }
  bool hasPendingOps() const { return !graph().nodes.empty(); }
  bool isInTrainingStep() const { return flushPolicy_.isInTrainingStep(); }
  void noteRead() { readAfterEachOp_.noteRead(); }
  void noteEagerOp() { readAfterEachOp_.noteOp(); }
  /// Forgets all that has been learned about the program. Compiled programs stay.
  void forgetLearned() BIDE_NEEDS_LOCK;
  /// Defers the allocation of a storage's memory, which fusion may make needless.
  LazyStorage& allocateLazily(c10::StorageImpl& storage, int64_t bytes) BIDE_NEEDS_LOCK;
  std::optional<c10::Scalar> peek(const at::Tensor& tensor) const BIDE_NEEDS_LOCK;

  /// Makes the buffer's storage an ordinary one, with its contents.
  void materialize(LazyStorage& buffer, Cause cause) BIDE_NEEDS_LOCK;
  void materializeAll(Cause cause) BIDE_NEEDS_LOCK;
  /// Orders what comes next on the device's current stream after all that was recorded on another.
  void enterStream(c10::Device device) BIDE_NEEDS_LOCK;
  c10::Stream stream() const { return graph().stream; }
  DeferredErrors& errors() { return errors_; }
  BackwardHistories& backwardHistories() { return backwardHistories_; }
  AttentionLengths& attentionLengths() { return attentionLengths_; }

  /// Adds the region's nodes if they are known. If not, the caller has to run its ops and then call `finishRegion`.
  std::optional<RegionCache::Outputs> replayRegion(const RegionCache::Inputs& inputs) BIDE_NEEDS_LOCK;
  /// Keeps the ops since `replayRegion` for the next time, if all were deferred. Null `outputs` say that one failed.
  void finishRegion(const RegionCache::Inputs& inputs, const RegionCache::Outputs* outputs) {
    regions_.finishCapture(graph(), inputs, outputs);
  }
  /// Something has happened that a replay would leave out.
  void abortRegionCapture() { regions_.abortCapture(); }

 private:
  Tracer() { StorageHook::setObserver(*this); }
  void onAccess(StorageHook& hook) override BIDE_NEEDS_LOCK {
    materialize(static_cast<LazyStorage&>(hook), {"raw memory was accessed"});
  }
  void raiseErrorsFor(const c10::StorageImpl* storage) override { errors_.raiseFor(storage); }

  const Graph& graph() const { return builder_.graph(); }
  void flush(Cause cause) BIDE_NEEDS_LOCK;
  void forgetPaths(const char* reason) BIDE_NEEDS_LOCK;
  bool resizeOutputs(const OpCall& call, const OpMeta& meta) BIDE_NEEDS_LOCK;
  /// For an empty graph. True if OpMetas may have been dropped.
  bool makeRoom() BIDE_NEEDS_LOCK;

  // Every op reads these, without the lock.
  static inline std::atomic<c10::DeviceType> deferredType_ = c10::kMeta;
  static inline std::atomic<bool> forBideDevice_ = false;

  Settings settings_;
  GraphBuilder builder_;
  FlushPolicy flushPolicy_;
  ReadAfterEachOp readAfterEachOp_;
  std::unique_ptr<Executor> executor_ = std::make_unique<Executor>();
  DeferredErrors errors_;
  RegionCache regions_;
  BackwardHistories backwardHistories_;
  AttentionLengths attentionLengths_;
  /// Whether a graph has been launched on the graph's stream since that became the stream.
  bool launchedOnStream_ = false;
};

/// Whether this thread's ops on a device type may be deferred.
bool mayDefer(c10::DeviceType type);

}  // namespace bide
