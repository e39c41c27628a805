#include "tracer/tracer.h"

#include <ATen/ops/_local_scalar_dense_native.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "tracer/backward_pass.h"
#include "tracer/interpret.h"
#include "tracer/overlap.h"

namespace bide {
namespace {

constexpr size_t kMostBlanks = 4096;

/// Such ops cost less than recording them, and their results are often read at once, as Adam's step counts are.
/// A backward pass, though, can be replayed only if all its ops wait.
bool isSmallAndReady(const Invocation& call) {
  return call.device.is_cpu() && !BackwardPass::isRunning() &&
         std::ranges::all_of(call.operands, [](const at::Tensor* operand) {
           if (operand->dim() != 0) return false;
           const Buffer* buffer = Buffer::of(storageOf(*operand));
           return buffer == nullptr || buffer->index < 0;
         });
}

/// Such as a data loader's batch. It has nothing to fuse with, and would take a kernel for each piece.
bool joinsManyReadyPieces(const Invocation& call) {
  constexpr size_t kManyPieces = 16;
  return call.operands.size() >= kManyPieces && call.op.family == "cat" &&
         std::ranges::all_of(call.operands, [](const at::Tensor* operand) {
           const Buffer* buffer = Buffer::of(storageOf(*operand));
           return buffer == nullptr || (buffer->input && !buffer->written);
         });
}

std::vector<std::pair<int, int>> findAliases(const Signature& signature, std::span<const Graph::Operand> operands) {
  std::vector<std::pair<int, int>> aliases;
  absl::flat_hash_map<int, c10::SmallVector<int, 2>> users;
  if (std::ranges::none_of(signature.operands, &Signature::Operand::written)) return aliases;
  for (int i = 0; i < std::ssize(operands); ++i) {
    c10::SmallVector<int, 2>& earlier = users[operands[i].buffer];
    for (int other : earlier) {
      if (signature.operands[i].written || signature.operands[other].written) aliases.emplace_back(other, i);
    }
    earlier.push_back(i);
  }
  return aliases;
}

/// Eager refuses dense tensors whose strides differ at all, even for a size of 1. It does not examine others.
bool isSameToEager(const Layout& a, const Layout& b) { return a == b || (a.addressesLike(b) && a.span() > a.numel()); }

bool hasHarmfulOverlap(const TrieNode& place, std::span<const Graph::Operand> operands) {
  return std::ranges::any_of(place.aliases, [&](std::pair<int, int> pair) {
    const Signature::Operand& a = place.signature->operands[pair.first];
    const Signature::Operand& b = place.signature->operands[pair.second];
    int64_t aOffset = operands[pair.first].offset;
    int64_t bOffset = operands[pair.second].offset;
    bool inStep = place.signature->op->elementwise && a.written != b.written && a.item == b.item &&
                  aOffset == bOffset && isSameToEager(a.layout, b.layout);
    return !inStep && mayOverlap(a.layout, aOffset, b.layout, bOffset);
  });
}

}  // namespace

Tracer& Tracer::get() {
  static auto* const kInstance = new Tracer;
  return *kInstance;
}

void Tracer::configure(const Settings* settings) {
  deferredType_ = c10::kMeta;
  settleAll({"a scope opened or closed"});
  rhythm_ = {};
  if (settings == nullptr) return;
  if (settings->simulateGpu != settings_.simulateGpu || settings->fallbacks != settings_.fallbacks) {
    executor_ = std::make_unique<Executor>();
  }
  settings_ = *settings;
  forBideDevice_ = settings->forBideDevice;
  deferredType_ = settings->device;
}

void Tracer::forgetPaths(const char* reason) {
  flush({reason});
  executor_->forgetPaths();
  regions_.forget();
  trie_ = std::make_unique<Trie>();
}

bool Tracer::makeRoom() {
  if (!trie_->isFull() && !signatures().needsSweep()) return false;
  trie_->sweep(executor_->sweep());
  regions_.forget();
  if (trie_->isFull()) forgetPaths("the record of earlier graphs was full");
  return true;
}

void Tracer::learn(std::unique_ptr<Signature> signature, const Outline& outline) {
  if (signatures().isFull()) flush({"the record of earlier graphs was full"});
  if (graph_.nodes.empty()) makeRoom();
  signatures().learn(std::move(signature), outline);
}

Tracer::Verdict Tracer::record(const Invocation& call, std::span<c10::IValue> arguments, Signature::Values& returns) {
  if (!defersOn(call.device.type()) || isSmallAndReady(call)) return Verdict::AtOnce;

  const Signature* signature = trie_->findSignature(cursor(), call.key());
  if (signature == nullptr) return Verdict::Unknown;
  if (!signature->deferrable || (settings_.policy == Policy::Auto && joinsManyReadyPieces(call)))
    return Verdict::AtOnce;
  // Only a recorded op has its indices checked.
  if (settings_.policy == Policy::Auto && graph_.nodes.empty() && !call.op.indexes && rhythm_.runsAtOnce())
    return Verdict::Pointless;
  enterStream(call.device);
  if (signature->resizes) return resizeOutputs(call, *signature) ? Verdict::TryAgain : Verdict::AtOnce;
  auto buildsAutogradGraph = [&] { return call.buildsAutogradGraph(); };
  regions_.noteRecordedOp();
  if (!regions_.isUnderWay(graph_)) {
    if (const char* reason = cuts_.reasonBefore(graph_, call.device, signature, buildsAutogradGraph)) flush({reason});
  }
  if (graph_.nodes.empty() && makeRoom()) return Verdict::TryAgain;
  if (errors_.hasErrors()) {
    for (const at::Tensor* operand : call.operands) errors_.raiseFor(&storageOf(*operand));
  }

  size_t firstBuffer = graph_.buffers.size();
  size_t firstOperand = graph_.operands.size();
  Wiring wiring;
  Verdict verdict = wire(call, *signature, wiring);
  std::span<const Graph::Operand> operands = std::span(graph_.operands).subspan(firstOperand);
  TrieNode* place = verdict == Verdict::Recorded ? findPlace(*signature, wiring, operands) : nullptr;
  if (place == nullptr || hasHarmfulOverlap(*place, operands)) {
    unwire(firstBuffer, firstOperand);
    if (verdict != Verdict::TryAgain || graph_.nodes.empty()) return Verdict::AtOnce;
    flush({"sees a storage as another dtype", &call.op});
    return Verdict::TryAgain;
  }

  if (call.op.indexes || call.op.alwaysFallsBack) place->source = language().currentLine();
  PhiloxState draws = addNode(*place, firstOperand, call.scalars, [&] { return call.generator(); });
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!signature->operands[i].written) continue;
    Buffer& buffer = *graph_.buffers[operands[i].buffer];
    buffer.written = true;
    buffer.hide(storageOf(*call.operands[i]));
    for (uint32_t n = 0; n < signature->operands[i].versionBumps; ++n)
      call.operands[i]->unsafeGetTensorImpl()->bump_version();
  }
  Tensors made;
  for (const Signature::Result& result : signature->results) {
    c10::Storage storage = emptyStorage(call.device);
    Buffer& buffer = Buffer::promise(*storage.unsafeGetStorageImpl(), result.bytes);
    buffer.written = true;
    addBuffer(buffer, result.layout.dtype);
    made.push_back(tensorOver(std::move(storage), result.layout, result.offset));
  }
  cuts_.note(buildsAutogradGraph, wiring.inputBytes);
  returns = signature->buildReturns(arguments, made, draws);
  executor_->follow(graph_);
  // Python runs long enough between ops to push these out of the cache, and for them to come back meanwhile.
  __builtin_prefetch(place->predicted);
  Buffer::prefetchIdle(call.device.type());
  return Verdict::Recorded;
}

PhiloxState Tracer::addNode(TrieNode& place, size_t firstOperand, std::span<const int64_t> scalars,
                            c10::function_ref<at::Generator()> generator) {
  const Signature& signature = *place.signature;
  if (signature.op->indexes) graph_.checks.push_back(static_cast<int>(graph_.nodes.size()));
  graph_.nodes.push_back({&place, &signature, static_cast<int>(firstOperand), static_cast<int>(graph_.buffers.size()),
                          static_cast<int>(graph_.scalars.size())});
  graph_.scalars.insert(graph_.scalars.end(), scalars.begin(), scalars.end());
  count(Metric::RecordedOps);
  if (signature.philoxIncrement == 0) return {};
  PhiloxState draws = reserveDraws(generator(), signature.philoxIncrement);
  graph_.scalars.insert(graph_.scalars.end(), {static_cast<int64_t>(draws.seed), static_cast<int64_t>(draws.offset)});
  return draws;
}

void Tracer::addBuffer(Buffer& buffer, c10::ScalarType dtype) {
  buffer.index = static_cast<int>(graph_.buffers.size());
  buffer.dtype = dtype;
  graph_.buffers.push_back(&buffer);
}

Buffer* Tracer::wireStorage(c10::StorageImpl& storage, c10::ScalarType dtype, Wiring& wiring) {
  Buffer* buffer = Buffer::of(storage);
  if (buffer != nullptr && buffer->index >= 0) {
    wiring.words.push_back(buffer->index);
    return buffer;
  }
  if (buffer != nullptr) {
    blanks_.erase(std::ranges::find(blanks_.rbegin(), blanks_.rend(), buffer).base() - 1);
  } else if (Buffer::canAdopt(storage) || (isSliceOfPrivateFile(storage) && !settings_.simulateGpu)) {
    buffer = &Buffer::adopt(storage);
    wiring.inputBytes += buffer->bytes;
  } else {
    return nullptr;
  }
  addBuffer(*buffer, dtype);
  wiring.words.push_back(Wiring::codeFor(*buffer));
  return buffer;
}

Tracer::Verdict Tracer::wire(const Invocation& call, const Signature& signature, Wiring& wiring) {
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const Signature::Operand& operand = signature.operands[i];
    const Buffer* buffer = wireStorage(storageOf(*call.operands[i]), operand.layout.dtype, wiring);
    if (buffer == nullptr) return Verdict::AtOnce;
    if (buffer->dtype != operand.layout.dtype) return Verdict::TryAgain;
    int64_t offset = operand.span == 0 ? 0 : call.operands[i]->storage_offset();
    if ((offset + operand.span) * operand.layout.itemSize() > buffer->bytes) return Verdict::AtOnce;
    graph_.operands.push_back({buffer->index, offset});
  }
  return Verdict::Recorded;
}

void Tracer::unwire(size_t buffers, size_t operands) {
  for (Buffer* buffer : std::span(graph_.buffers).subspan(buffers)) {
    buffer->index = -1;
    if (buffer->input) {
      buffer->settle();
    } else {
      blanks_.push_back(buffer);
    }
  }
  graph_.buffers.resize(buffers);
  graph_.operands.resize(operands);
}

TrieNode* Tracer::findPlace(const Signature& signature, const Wiring& wiring,
                            std::span<const Graph::Operand> operands) {
  if (TrieNode* known = trie_->findChild(cursor(), signature, wiring.words)) {
    if (!hasHarmfulOverlap(*known, operands)) count(Metric::ReusedNodes);
    return known;
  }
  return trie_->addChild(cursor(), {.signature = &signature,
                                    .wiring = {wiring.words.begin(), wiring.words.end()},
                                    .aliases = findAliases(signature, operands),
                                    .source = language().currentLine()});
}

bool Tracer::resizeOutputs(const Invocation& call, const Signature& signature) {
  absl::flat_hash_map<const c10::StorageImpl*, int> uses;
  for (const at::Tensor* operand : call.operands) ++uses[&storageOf(*operand)];
  for (size_t i = 0; i < call.operands.size(); ++i) {
    if (!signature.operands[i].resized) continue;
    c10::StorageImpl& storage = storageOf(*call.operands[i]);
    if (storage.nbytes() != 0 || uses[&storage] != 1 || Buffer::of(storage) != nullptr || !Buffer::canAdopt(storage) ||
        call.operands[i]->storage_offset() != 0) {
      return false;
    }
  }
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const std::optional<Layout>& layout = signature.operands[i].resized;
    if (!layout) continue;
    promise(storageOf(*call.operands[i]), layout->span() * layout->itemSize());
    call.operands[i]->unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(layout->sizes), layout->strides);
  }
  return true;
}

Buffer& Tracer::promise(c10::StorageImpl& storage, int64_t bytes) {
  enterStream(storage.device());
  if (blanks_.size() >= kMostBlanks) {
    while (!blanks_.empty()) settleBlank(*blanks_.back());
  }
  return *blanks_.emplace_back(&Buffer::promise(storage, bytes));
}

std::optional<c10::Scalar> Tracer::peek(const at::Tensor& tensor) const {
  const Buffer* buffer = tensor.has_storage() ? Buffer::of(storageOf(tensor)) : nullptr;
  if (graph_.nodes.empty() && buffer == nullptr && errors_.empty() && tensor.is_cpu() && tensor.numel() == 1 &&
      isPlain(tensor))
    return at::native::_local_scalar_dense_cpu(tensor);
  return buffer != nullptr ? evaluateOnHost(graph_, *buffer, tensor) : std::nullopt;
}

void Tracer::settleBlank(Buffer& buffer) {
  if (buffer.isLive()) {
    c10::StreamGuard stream(graph_.stream);
    buffer.memory = allocate(graph_.stream.device(), buffer.bytes);
  }
  blanks_.erase(std::ranges::find(blanks_.rbegin(), blanks_.rend(), &buffer).base() - 1);
  buffer.settle();
}

void Tracer::settle(Buffer& buffer, Cause cause) {
  if (buffer.index < 0) return settleBlank(buffer);
  flush(cause);
  enterStream(graph_.stream.device());
}

void Tracer::settleAll(Cause cause) {
  flush(cause);
  while (!blanks_.empty()) settleBlank(*blanks_.back());
}

void Tracer::flush(Cause cause) {
  if (graph_.nodes.empty()) return;
  JournalEvent event(EventKind::Flush, cause.str());
  RECORD_FUNCTION("bide::flush", c10::ArrayRef<const c10::IValue>());
  count(Metric::Flushes);
  regions_.noteFlush(graph_);
  rhythm_.noteFlush(graph_.nodes.size());
  graph_.hasBackward = cuts_.sawBackward();
  executor_->execute(graph_, settings_, cause, errors_);
  // PyTorch checks for the hook and calls it in two steps, between which a storage must not change.
  language().exclusively([&] {
    for (Buffer* buffer : graph_.buffers) buffer->settle();
  });
  graph_.clear();
  cuts_ = {};
  launchedOnStream_ = graph_.stream.device_type() != c10::kCPU;
}

void Tracer::enterStream(c10::Device device) {
  if (device.is_cpu() && graph_.stream.device_type() == c10::kCPU) return;
  c10::Stream current = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  if (current == graph_.stream) return;
  settleAll({"the stream changed"});
  // An event that C++ code recorded on the old stream came before the work that was pending then.
  if (std::exchange(launchedOnStream_, false) && device.is_cuda()) {
    c10::Event launched(device.type());
    launched.record(graph_.stream);
    launched.block(current);
  }
  graph_.stream = current;
}

}  // namespace bide
