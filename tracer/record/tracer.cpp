#include "tracer/record/tracer.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <absl/container/flat_hash_map.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/graph_task.h>

#include "runtime/base/simulated_streams.h"
#include "runtime/capacity.h"
#include "runtime/streams.h"
#include "tracer/execute/host_evaluation.h"
#include "tracer/execute/op_by_op.h"
#include "tracer/ops/index_check.h"
#include "tracer/support/older_ops.h"

namespace bide {

bool threadMayRecord() {
  return modeOfCaller() == ThreadMode::Record && !at::in_parallel_region() && !mayBeInOlderOp() &&
         (!Tracer::defersOn(c10::kCUDA) || gpu::isInPrimaryContext());
}

bool mayDefer(c10::DeviceType type) { return Tracer::defersOn(type) && threadMayRecord(); }

Tracer& Tracer::get() {
  static auto* const kInstance = new Tracer;
  return *kInstance;
}

void Tracer::configure(const Settings* settings) {
  // Other threads look at `deferredType_` without the lock, so it must stand until nothing is pending.
  materializeAll({"a scope opened or closed"});
  settleStreams();
  readAfterEachOp_ = {};
  if (settings == nullptr) {
    deferredType_ = c10::kMeta;
    settings_.onlyReplays = false;
    firstThread_.reset();
    isSharedByThreads_ = false;
    return;
  }
  if (!settings->compilesLike(settings_)) {
    executor_ = std::make_unique<Executor>();
  }
  settings_ = *settings;
  builder_.setAdoptsFileSlices(!settings->simulateGpu);
  if (settings->onlyReplays) return;
  forBideDevice_ = settings->forBideDevice;
  skipsPython_ = settings->forBideDevice ? Policy::Never : settings->skipsPython;
  deferredType_ = settings->device;
}

void Tracer::forgetPaths(const char* reason) {
  flush({reason});
  executor_->forgetPaths();
  regions_.forget();
  builder_.forgetPaths();
}

void Tracer::forgetLearned() {
  forgetPaths("the record of earlier graphs was emptied");
  readAfterEachOp_ = {};
  backwardHistories_.clear();
  attentionLengths_ = {};
}

bool Tracer::makeRoom() {
  if (!builder_.trie().isFull() && !metas().needsSweep()) return false;
  builder_.trie().sweep(executor_->sweep());
  regions_.forget();
  if (builder_.trie().isFull()) forgetPaths("the record of earlier graphs was full");
  return true;
}

void Tracer::learn(std::unique_ptr<OpMeta> meta, const ShapePattern& pattern) {
  if (metas().isFull()) flush({"the record of earlier graphs was full"});
  if (graph().nodes.empty()) makeRoom();
  metas().learn(std::move(meta), pattern);
}

Tracer::Verdict Tracer::record(const OpCall& call, std::span<c10::IValue> arguments, OpMeta::Values& returns) {
  if (!defersOn(call.device.type()) || isSmallAndReady(call)) return Verdict::RunEagerly;

  const OpMeta* meta = builder_.findMeta(call.key());
  // A number that has been changing stays an argument of the program when it happens to be 1.
  if (const OpMeta* predicted = call.hasConstantOne ? builder_.predictedMeta() : nullptr;
      predicted != nullptr && predicted != meta && predicted->op == &call.op) {
    OpCall alike(call.op, call.arguments, call.device.type(), predicted->eager.get());
    if (alike.key() != call.key() && alike.key().structure() == predicted->key.structure() &&
        builder_.findMeta(alike.key()) != nullptr)
      return record(alike, arguments, returns);
  }
  if (meta == nullptr) return Verdict::NoMeta;
  if (!meta->deferrable || (settings_.policy == Policy::Auto && joinsManyReadyPieces(call))) return Verdict::RunEagerly;
  if (hasReadyBadIndex(call, *meta)) return Verdict::RunEagerly;
  // Only a recorded op has its indices checked.
  bool mayStayEager = settings_.policy == Policy::Auto && !call.op.indexes;
  if (mayStayEager && graph().nodes.empty() && readAfterEachOp_.holds()) return Verdict::ReadAfterEachOp;
  std::optional<c10::Stream> joining = enterOrJoin(call.device);
  if (meta->resizes) return resizeOutputs(call, *meta) ? Verdict::Retry : Verdict::RunEagerly;
  auto buildsAutogradGraph = [&] { return call.buildsAutogradGraph(); };
  regions_.noteRecordedOp();
  if (!regions_.forbidsCut(graph())) {
    if (const char* reason = flushPolicy_.reasonBefore(graph(), call.device, meta, buildsAutogradGraph)) cut(reason);
  }
  if (joining && graph().nodes.empty()) return Verdict::Retry;
  if (mayStayEager && graph().nodes.empty() && noRepeats_.holds()) {
    noRepeats_.noteOp();
    if (!buildsAutogradGraph()) return Verdict::NoRepeats;
  }
  if (graph().nodes.empty() && makeRoom()) return Verdict::Retry;
  if (errors_.hasErrors()) errors_.raise();

  c10::SmallVector<GraphBuilder::Operand, 8> operands;
  operands.resize(call.operands.size());
  for (size_t i = 0; i < operands.size(); ++i)
    operands[i] = {.tensor = call.operands[i], .offset = call.operands[i]->storage_offset()};
  Tensors made;
  auto makeResult = [&](const OpMeta::Result& result) BIDE_NEEDS_LOCK -> LazyStorage& {
    made.push_back(tensorOver(emptyStorage(call.device), result.layout, result.offset));
    LazyStorage& buffer = LazyStorage::allocateLazily(storageOf(made.back()), result.bytes);
    if (joining) buffer.owner = joining;
    return buffer;
  };
  auto [status, draws, inputBytes] =
      builder_.append(*meta, operands, call.scalars, [&] { return call.generator(); }, makeResult);
  if (status == GraphBuilder::Status::OtherDtype && hasPendingOps()) {
    flush({"sees a storage as another dtype", &call.op.handle.operator_name()});
    return Verdict::Retry;
  }
  if (status != GraphBuilder::Status::Appended) return Verdict::RunEagerly;

  if (joining) followers_.add(*joining, position());
  TrieNode* trieNode = graph().nodes.back().trieNode;
  if (call.op.indexes || call.op.alwaysFallsBack) trieNode->source = frontend().currentLine();
  flushPolicy_.note(buildsAutogradGraph, inputBytes);
  returns = meta->buildReturns(arguments, made, draws);
  executor_->follow(graph());
  executor_->runAhead(graph(), settings_, errors_);
  // Python runs long enough between ops to push these out of the cache, and for them to come back meanwhile.
  __builtin_prefetch(trieNode->predicted);
  LazyStorage::prefetchIdle(call.device.type());
  return Verdict::Recorded;
}

std::optional<Tracer::Verdict> Tracer::rest(c10::Device device, bool buildsAutogradGraph, bool readsValue) {
  if (settings_.policy != Policy::Auto || settings_.simulateGpu || !graph().nodes.empty() || !errors_.empty())
    return std::nullopt;
  enterStream(device);
  if (readAfterEachOp_.holds()) {
    abortRegionCapture();
    if (!readsValue) noteEagerOp();
    return Verdict::ReadAfterEachOp;
  }
  if (!noRepeats_.holds() || buildsAutogradGraph || readsValue) return std::nullopt;
  abortRegionCapture();
  noRepeats_.noteOp();
  return Verdict::NoRepeats;
}

bool Tracer::hasReadyBadIndex(const OpCall& call, const OpMeta& meta) const {
  if (!call.op.indexes || settings_.runsGpuKernels() || runsBackwardNodes()) return false;
  // One that an error has poisoned has no memory.
  return hasBadIndex(meta, call.operands, [](const at::Tensor& index) {
    return isReady(index) && storageOf(index)._mutable_data_ptr_no_checks().get() != nullptr;
  });
}

std::optional<RegionCache::Outputs> Tracer::replayRegion(const RegionCache::Inputs& inputs) {
  regions_.abortCapture();
  if (inputs.tensors.empty()) return std::nullopt;
  c10::DeviceType type = inputs.tensors[0].device().type();
  bool isAlone = inputs.isAlone && settings_.onlyReplays && settings_.device == type && threadMayRecord() &&
                 (type == c10::kCPU || gpu::isInPrimaryContext());
  if (!isAlone && !mayDefer(type)) return std::nullopt;
  std::optional<RegionCache::Key> key = RegionCache::keyOf(inputs);
  if (!key) return std::nullopt;
  c10::Device device = inputs.tensors[0].device();
  enterStream(device);
  const RegionCache::Recording* recording = regions_.find(*key);
  auto tracksGradients = [&] { return inputs.tracksGradients; };
  const OpMeta* first = recording != nullptr ? recording->nodes.front() : nullptr;
  if (const char* reason = flushPolicy_.reasonBefore(graph(), device, first, tracksGradients)) cut(reason);
  if (noRepeats_.holds()) return std::nullopt;
  flushPolicy_.note(tracksGradients, 0);
  if (graph().nodes.empty() && makeRoom()) recording = nullptr;
  if (errors_.hasErrors()) errors_.raise();
  if (recording == nullptr || !RegionCache::canReplay(*recording, inputs) ||
      (inputs.keepsCuts && flushPolicy_.mayCutAmong(graph(), recording->nodes))) {
    if (!inputs.isAlone) regions_.beginCapture(std::move(*key), graph(), inputs.keepsCuts);
    return std::nullopt;
  }
  auto onNode = [&](int64_t inputBytes) BIDE_NEEDS_LOCK {
    flushPolicy_.note([] { return false; }, inputBytes);
    executor_->follow(graph());
  };
  RegionCache::Outputs outputs = RegionCache::replay(*recording, inputs, builder_, onNode);
  executor_->runAhead(graph(), settings_, errors_);
  return outputs;
}

bool Tracer::resizeOutputs(const OpCall& call, const OpMeta& meta) {
  absl::flat_hash_map<const c10::StorageImpl*, int> uses;
  for (const at::Tensor* operand : call.operands) ++uses[&storageOf(*operand)];
  for (size_t i = 0; i < call.operands.size(); ++i) {
    if (!meta.operands[i].resized) continue;
    c10::StorageImpl& storage = storageOf(*call.operands[i]);
    if (storage.nbytes() != 0 || uses[&storage] != 1 || LazyStorage::of(storage) != nullptr ||
        !LazyStorage::canAdopt(storage) || call.operands[i]->storage_offset() != 0) {
      return false;
    }
  }
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const std::optional<Layout>& layout = meta.operands[i].resized;
    if (!layout) continue;
    allocateLazily(storageOf(*call.operands[i]), layout->span() * layout->itemSize());
    call.operands[i]->unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(layout->sizes), layout->strides);
  }
  return true;
}

LazyStorage& Tracer::allocateLazily(c10::StorageImpl& storage, int64_t bytes) {
  std::optional<c10::Stream> joining = enterOrJoin(storage.device());
  LazyStorage& buffer = builder_.allocateLazily(storage, bytes);
  if (joining) buffer.owner = joining;
  return buffer;
}

bool Tracer::resizeLazily(c10::StorageImpl& storage, int64_t bytes) {
  noteThread();
  if (!mayDefer(storage.device_type()) || !storage.resizable() || isSharedByThreads_ || errors_.hasErrors())
    return false;
  abortRegionCapture();
  if (LazyStorage* buffer = LazyStorage::of(storage)) {
    // A watched storage has nothing pending.
    if (bytes != 0 || (buffer->index < 0 && buffer->input)) return false;
    frontend().exclusively([&] { buffer->abandon(storage); });
    return true;
  }
  const c10::Allocator* allocator = storage.allocator();
  bool isUsual = allocator == allocatorFor(storage.device_type()) || allocator == c10::GetDefaultCPUAllocator();
  if (bytes <= 0 || storage.nbytes() != 0 || !isUsual || !LazyStorage::canAdopt(storage) ||
      !couldFit(bytes, storage.device()))
    return false;
  allocateLazily(storage, bytes);
  return true;
}

std::optional<c10::Scalar> Tracer::peek(const at::Tensor& tensor) {
  const LazyStorage* buffer = tensor.has_storage() ? LazyStorage::of(storageOf(tensor)) : nullptr;
  if (errors_.hasErrors()) return std::nullopt;
  if (graph().nodes.empty() && buffer == nullptr && errors_.empty() && !settings_.simulateGpu && tensor.is_cpu() &&
      tensor.numel() == 1 && isPlain(tensor))
    return at::native::_local_scalar_dense_cpu(tensor);
  if (buffer == nullptr) return std::nullopt;
  std::function<void(std::span<LazyStorage* const>)> fetcher;
  if (settings_.runsGpuKernels() && !isSharedByThreads_ && currentStream(stream().device()) == stream())
    fetcher = [&](std::span<LazyStorage* const> inputs) BIDE_NEEDS_LOCK { fetch(inputs); };
  std::optional<c10::Scalar> value = evaluateOnHost(graph(), *buffer, tensor, fetcher);
  if (errors_.hasErrors()) return std::nullopt;
  if (value) waits_.awaitAsyncWork();
  return value;
}

at::Tensor Tracer::computeAside(const at::Tensor& tensor) {
  const LazyStorage* buffer = isPlain(tensor) ? LazyStorage::of(storageOf(tensor)) : nullptr;
  if (buffer == nullptr || !isBeforeEndOfStep() || isSharedByThreads_ || currentStream(stream().device()) != stream())
    return {};
  CleanDispatch clean;
  if (settings_.simulateGpu) simulated::beginLaunch(stream().id());
  at::Tensor copy = runAside(graph(), *buffer, tensor, [&](const LazyStorage& input) BIDE_NEEDS_LOCK {
    if (!errors_.empty()) errors_.awaitChecksOf(input.storage()._unsafe_get_target(), graph());
    return !errors_.hasErrors();
  });
  if (copy.defined() && settings_.runsGpuKernels()) waits_.skip(stream(), /*hasPendingOps=*/true);
  return copy;
}

void Tracer::fetch(std::span<LazyStorage* const> inputs) {
  for (const LazyStorage* input : inputs) {
    if (!errors_.empty()) errors_.awaitChecksOf(input->storage()._unsafe_get_target(), graph());
  }
  if (errors_.hasErrors()) return;
  CleanDispatch clean;
  if (settings_.simulateGpu) simulated::beginLaunch(stream().id());
  for (LazyStorage* input : inputs) {
    if (input->known.onHost.defined() && waits_.maySkip()) continue;
    Layout bytes{c10::kByte, {input->bytes}, {1}};
    input->known.onHost = tensorOver(input->memory.get(), input->bytes, stream().device(), bytes, 0)
                              .to(c10::kCPU, c10::kByte, /*non_blocking=*/false, /*copy=*/true);
    if (input->bytes != 0) waits_.noteWholeWait();
  }
  waits_.skip(stream(), /*hasPendingOps=*/true);
}

void Tracer::onAccess(StorageHook& hook) {
  materialize(static_cast<LazyStorage&>(hook), {"raw memory was accessed"});
  // Eager kernels ask for their operands' memory too.
  if (threadMode() == ThreadMode::Record) noteUnseenWork();
}

void Tracer::materialize(LazyStorage& buffer, Cause cause) {
  auto storage = buffer.storage().lock();
  finishWrites(buffer, cause);
  if (!storage) return;
  if (LazyStorage* watched = LazyStorage::of(*storage)) builder_.unwatch(*watched);
  TracerLock::dropLater(std::move(storage));
}

void Tracer::finishWrites(LazyStorage& buffer, Cause cause) {
  if (buffer.index < 0 && !buffer.input) builder_.allocateNow(buffer);
  if (buffer.index < 0) return;
  flush(cause);
  if (streamOrder_.hasLeftStream()) streamOrder_.settle();
}

void Tracer::materializeAll(Cause cause) {
  flush(cause);
  builder_.allocateAllNow();
  builder_.unwatchAll();
  noteUnseenWork();
}

void Tracer::payBackWaits() {
  if (waits_.owesPendingOps()) flush({"a wait that was put off became due"});
  waits_.payBack();
}

void Tracer::noteUnseenWork() {
  payBackWaits();
  waits_.noteUnseenWork();
}

void Tracer::discardPoisoned() {
  if (!errors_.isUnsettled()) return;
  builder_.unwatchAll();
  errors_.discardPoisoned();
}

void Tracer::cut(const char* reason) {
  if (settings_.policy == Policy::Auto && !flushPolicy_.isInTrainingStep()) noRepeats_.noteFlush(graph());
  launchGraph({reason});
}

void Tracer::flush(Cause cause) {
  // A read or a sync may end a round of a long loop, which has to be recorded from its start.
  noRepeats_ = {};
  launchGraph(cause);
}

void Tracer::launchGraph(Cause cause) {
  if (graph().nodes.empty()) return;
  TimedEvent event(EventKind::Flush, cause.str());
  RECORD_FUNCTION("bide::flush", c10::ArrayRef<const c10::IValue>());
  count(Metric::Flushes);
  regions_.noteFlush(graph());
  readAfterEachOp_.noteFlush(graph().nodes.size());
  builder_.setHasBackward(flushPolicy_.sawBackward());
  executor_->execute(graph(), settings_, cause, errors_);
  if (!graph().collectives.empty()) collectives_.noteLaunched(stream());
  followers_.release(stream());
  builder_.finishGraph();
  waits_.noteFlush(stream());
  provenBytes_ = errors_.isUnsettled() ? 0 : std::max(provenBytes_, askedBytes_);
  askedBytes_ = 0;
  discardPoisoned();
  flushPolicy_ = {};
}

void Tracer::enterStream(c10::Device device) {
  noteThread();
  c10::Stream current = currentStream(device);
  if (current != graph().stream) {
    materializeAll({"the stream changed"});
    builder_.setStream(current);
    collectives_.holdBack(current);
  }
  if (!streamOrder_.isCurrent(current)) streamOrder_.enter(current);
}

std::optional<c10::Stream> Tracer::enterOrJoin(c10::Device device) {
  if (!followers_.empty()) {
    noteThread();
    c10::Stream current = currentStream(device);
    if (!isSharedByThreads_ && followers_.positionOf(current) == position()) {
      if (!streamOrder_.isCurrent(current)) streamOrder_.enter(current);
      // The op also comes after whatever that stream has really been given.
      orderAfter(current, stream());
      return current;
    }
  }
  enterStream(device);
  return std::nullopt;
}

std::optional<int64_t> Tracer::postponeEvent(c10::Stream stream) {
  noteThread();
  bool hasStepEnded = flushPolicy_.sawBackward() && torch::autograd::get_current_graph_task_id() == -1;
  // The default stream must not come to work in a side stream's graph.
  if (graph().nodes.empty() || graph().stream.id() != 0 || hasStepEnded || isSharedByThreads_ || !threadMayRecord() ||
      streamOrder_.hasLeftStream())
    return std::nullopt;
  abortRegionCapture();
  return stream == graph().stream ? position() : followers_.positionOf(stream);
}

bool Tracer::followPendingOps(c10::Stream stream, int64_t position) {
  if (position <= graph().firstPosition) return false;
  if (stream != graph().stream) followers_.add(stream, position);
  return true;
}

void Tracer::settleStreams() {
  payBackWaits();
  if (streamOrder_.hasLeftStream()) flush({"the stream changed"});
  streamOrder_.settle();
}

void Tracer::launchCollectives(Cause cause) {
  if (!graph().collectives.empty()) flush(cause);
}

bool Tracer::isBeforeEndOfStep() const {
  bool isInBackward = torch::autograd::get_current_graph_task_id() != -1;
  return isInBackward || (flushPolicy_.isInTrainingStep() && !flushPolicy_.sawBackward());
}

void Tracer::noteThread() {
  if (!firstThread_) firstThread_ = currentThread();
  isSharedByThreads_ |= !mayBeSameThread(*firstThread_, currentThread());
}

bool Tracer::hasPendingOpsOfThread() const {
  return std::ranges::any_of(graph().nodes,
                             [](const Graph::Node& node) { return mayBeSameThread(node.thread, currentThread()); });
}

void Tracer::beforeRead(const c10::StorageImpl& storage) {
  if (errors_.empty()) return;
  errors_.awaitChecksOf(&storage, graph());
  raiseKnownErrors();
}

void Tracer::raiseErrors(bool wait) {
  if (errors_.empty()) return;
  wait ? errors_.awaitAll(graph()) : errors_.poll(graph());
  raiseKnownErrors();
}

void Tracer::raiseKnownErrors() {
  if (errors_.isUnsettled()) flush({"an earlier op failed"});
  discardPoisoned();
  errors_.raise();
}

int64_t Tracer::unprovenBytes() {
  askedBytes_ = graph().bytes;
  return askedBytes_ > provenBytes_ ? graph().peakBytes(graph().liveness()) : 0;
}

}  // namespace bide
