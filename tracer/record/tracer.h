// Keeps the pending graph: adds ops to it, and flushes it when something needs their results.
#pragma once

#include "tracer/execute/executor.h"
#include "tracer/record/attention_lengths.h"
#include "tracer/record/backward_history.h"
#include "tracer/record/collective_order.h"
#include "tracer/record/flush_policy.h"
#include "tracer/record/following_streams.h"
#include "tracer/record/host_waits.h"
#include "tracer/record/region_cache.h"
#include "tracer/record/stream_order.h"
#include "tracer/support/event_log.h"

namespace bide {

/// There is one for the process. It owns all that is learned about the program.
class Tracer final : public StorageObserver {
 public:
  enum class Verdict : uint8_t { Recorded, RunEagerly, ReadAfterEachOp, NoRepeats, NoMeta, Retry };

  static Tracer& get() BIDE_NEEDS_LOCK;

  static bool defersOn(c10::DeviceType type) {
    return deferredType_.load(std::memory_order_relaxed) == type &&
           (!forBideDevice_.load(std::memory_order_relaxed) || InDeviceOp::isActive());
  }
  static bool defersAnything() { return deferredType_.load(std::memory_order_relaxed) != c10::kMeta; }
  static Policy skipsPython() { return skipsPython_.load(std::memory_order_relaxed); }

  /// Flushes, then takes new settings or, given none, stops deferring.
  void configure(const Settings* settings) BIDE_NEEDS_LOCK;
  const Settings& settings() const { return settings_; }

  /// If the op is recorded, `returns` gets what it returns.
  Verdict record(const OpCall& call, std::span<c10::IValue> arguments, OpMeta::Values& returns) BIDE_NEEDS_LOCK;
  /// For an op that is plainly on the scope's device: the verdict, if `record` would leave any such op eager for now.
  std::optional<Verdict> rest(c10::Device device, bool buildsAutogradGraph, bool readsValue) BIDE_NEEDS_LOCK;
  void learn(std::unique_ptr<OpMeta> meta, const ShapePattern& pattern) BIDE_NEEDS_LOCK;
  OpMetaCache& metas() { return builder_.trie().metas(); }
  bool hasPendingOps() const { return !graph().nodes.empty(); }
  bool isInTrainingStep() const { return flushPolicy_.isInTrainingStep(); }
  void noteRead() {
    readAfterEachOp_.noteRead();
    noRepeats_ = {};
  }
  void noteEagerOp() { readAfterEachOp_.noteOp(); }
  /// Forgets all that has been learned about the program. Compiled programs stay.
  void forgetLearned() BIDE_NEEDS_LOCK;
  /// Defers the allocation of a storage's memory, which fusion may make needless.
  LazyStorage& allocateLazily(c10::StorageImpl& storage, int64_t bytes) BIDE_NEEDS_LOCK;
  /// Frees all of a storage or gives an empty one a size, with no flush. False if PyTorch has to resize it.
  bool resizeLazily(c10::StorageImpl& storage, int64_t bytes) BIDE_NEEDS_LOCK;
  std::optional<c10::Scalar> peek(const at::Tensor& tensor) BIDE_NEEDS_LOCK;
  /// A copy of a pending tensor that a few small ops make, if a flush would store what autograd has saved.
  at::Tensor computeAside(const at::Tensor& tensor) BIDE_NEEDS_LOCK;

  /// Makes the buffer's storage an ordinary one, with its contents.
  void materialize(LazyStorage& buffer, Cause cause) BIDE_NEEDS_LOCK;
  /// Enough for an op that only reads it: the storage may stay watched.
  void finishWrites(LazyStorage& buffer, Cause cause) BIDE_NEEDS_LOCK;
  void materializeAll(Cause cause) BIDE_NEEDS_LOCK;
  void watch(c10::StorageImpl& storage, KnownContents known) BIDE_NEEDS_LOCK {
    builder_.watch(storage, std::move(known));
  }
  HostWaits& waits() { return waits_; }
  /// Makes the waits that were skipped, since code that Bide cannot see may rely on them.
  void payBackWaits() BIDE_NEEDS_LOCK;
  /// Code that Bide cannot see is about to use the device.
  void noteUnseenWork() BIDE_NEEDS_LOCK;
  /// Flushes what was recorded on another stream than the device's current one.
  void enterStream(c10::Device device) BIDE_NEEDS_LOCK;
  /// Orders this thread's current streams after what it has recorded on others. Call it before an announced change of
  /// stream, and after a flush that the user's own events are to cover.
  void settleStreams() BIDE_NEEDS_LOCK;
  c10::Stream stream() const { return graph().stream; }
  /// For an event that is recorded on a stream with no flush: the position of the pending ops that it then misses.
  /// Nothing if the graph had better be flushed.
  std::optional<int64_t> postponeEvent(c10::Stream stream);
  /// Makes a stream wait for the ops before such a position. False if those have been launched.
  bool followPendingOps(c10::Stream stream, int64_t position);

  /// Notes that this thread is using the tracer.
  void noteThread();
  bool isSharedByThreads() const { return isSharedByThreads_; }
  bool hasPendingOpsOfThread() const;
  bool hasPendingChecks() const { return graph().hasChecks; }

  CollectiveOrder& collectives() { return collectives_; }
  /// Says what the op that has just been recorded stands for.
  void attach(std::shared_ptr<Collective> collective) { builder_.attach(std::move(collective)); }
  /// Flushes if any is pending, since other ranks wait for them.
  void launchCollectives(Cause cause) BIDE_NEEDS_LOCK;
  /// Whether the pending graph is a training step that has yet to end.
  bool isBeforeEndOfStep() const;

  bool mayHaveErrors() const { return !errors_.empty(); }
  /// Waits for the index checks that a storage's contents depend on, and then does `raiseErrors`.
  void beforeRead(const c10::StorageImpl& storage) override BIDE_NEEDS_LOCK;
  /// Raises this thread's error, if one is known by now. `wait` first waits for all checks.
  void raiseErrors(bool wait = false) BIDE_NEEDS_LOCK;
  void abandonErrors() { errors_.abandon(); }
  /// How many ops have been recorded in all.
  int64_t position() const { return graph().firstPosition + std::ssize(graph().nodes); }
  /// The most memory that the pending graph would take op by op, or zero if one as large has run.
  int64_t unprovenBytes();

  BackwardHistories& backwardHistories() { return backwardHistories_; }
  AttentionLengths& attentionLengths() { return attentionLengths_; }

  /// Adds the region's nodes if they are known. If not, the caller has to run its ops and then call `finishRegion`.
  std::optional<RegionCache::Outputs> replayRegion(const RegionCache::Inputs& inputs) BIDE_NEEDS_LOCK;
  /// Keeps the ops since `replayRegion` for the next time, if all were deferred. Null `outputs` say that one failed.
  std::vector<int64_t> finishRegion(const RegionCache::Inputs& inputs, const RegionCache::Outputs* outputs) {
    return regions_.finishCapture(graph(), inputs, outputs);
  }
  /// Something has happened that a replay would leave out.
  void abortRegionCapture() {
    regions_.abortCapture();
    ++interruptions_;
  }
  /// How often that has been.
  int64_t interruptions() const { return interruptions_; }

 private:
  Tracer() { StorageHook::setObserver(*this); }
  void onAccess(StorageHook& hook) override BIDE_NEEDS_LOCK;

  const Graph& graph() const { return builder_.graph(); }
  void flush(Cause cause) BIDE_NEEDS_LOCK;
  /// A flush that the `FlushPolicy` has asked for.
  void cut(const char* reason) BIDE_NEEDS_LOCK;
  /// What both of those come down to.
  void launchGraph(Cause cause) BIDE_NEEDS_LOCK;
  /// Like `enterStream`, but the ops of a stream that comes after all that is pending join the graph, and so run on its
  /// stream. Returns the current stream if it is such a one.
  std::optional<c10::Stream> enterOrJoin(c10::Device device) BIDE_NEEDS_LOCK;
  /// Flushes what was recorded after an op that is now known to have failed, and raises this thread's error.
  void raiseKnownErrors() BIDE_NEEDS_LOCK;
  void discardPoisoned() BIDE_NEEDS_LOCK;
  /// Makes the contents of inputs known on the host, unless an error is found.
  void fetch(std::span<LazyStorage* const> inputs) BIDE_NEEDS_LOCK;
  void forgetPaths(const char* reason) BIDE_NEEDS_LOCK;
  /// Whether eager would raise at once, and the index is at hand.
  bool hasReadyBadIndex(const OpCall& call, const OpMeta& meta) const;
  bool resizeOutputs(const OpCall& call, const OpMeta& meta) BIDE_NEEDS_LOCK;
  /// For an empty graph. True if OpMetas may have been dropped.
  bool makeRoom() BIDE_NEEDS_LOCK;

  // Every op reads these, without the lock.
  static inline std::atomic<c10::DeviceType> deferredType_ = c10::kMeta;
  static inline std::atomic<bool> forBideDevice_ = false;
  static inline std::atomic<Policy> skipsPython_ = Policy::Never;

  Settings settings_;
  GraphBuilder builder_;
  FlushPolicy flushPolicy_;
  ReadAfterEachOp readAfterEachOp_;
  NoRepeats noRepeats_;
  std::unique_ptr<Executor> executor_ = std::make_unique<Executor>();
  DeferredErrors errors_;
  RegionCache regions_;
  int64_t interruptions_ = 0;
  BackwardHistories backwardHistories_;
  AttentionLengths attentionLengths_;
  StreamOrder streamOrder_;
  FollowingStreams followers_;
  CollectiveOrder collectives_;
  HostWaits waits_;
  /// The first thread that has used the tracer since deferring began, and whether another has.
  std::optional<ThreadId> firstThread_;
  bool isSharedByThreads_ = false;
  /// Of the buffers of the largest graph that `unprovenBytes` was asked about and that then ran, and of this one.
  int64_t provenBytes_ = 0;
  int64_t askedBytes_ = 0;
};

/// Whether this thread's ops may be recorded, if their device's are.
bool threadMayRecord();

/// Whether this thread's ops on a device type may be deferred.
bool mayDefer(c10::DeviceType type);

}  // namespace bide
