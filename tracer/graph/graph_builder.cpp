#include "tracer/graph/graph_builder.h"

#include <absl/container/flat_hash_map.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/graph_task.h>

#include "tracer/ops/overlap.h"

namespace bide {
namespace {

/// A loop that only calls `empty` must not pile them up.
constexpr size_t kMaxUnallocated = 4096;
/// One that has been dropped keeps its memory until the next flush.
constexpr size_t kMaxWatched = 32;

std::vector<std::pair<int, int>> findAliases(const OpMeta& meta, std::span<const Graph::Operand> operands) {
  std::vector<std::pair<int, int>> aliases;
  absl::flat_hash_map<int, c10::SmallVector<int, 2>> users;
  if (std::ranges::none_of(meta.operands, &OpMeta::Operand::written)) return aliases;
  for (int i = 0; i < std::ssize(operands); ++i) {
    c10::SmallVector<int, 2>& earlier = users[operands[i].buffer];
    for (int other : earlier) {
      if (meta.operands[i].written || meta.operands[other].written) aliases.emplace_back(other, i);
    }
    earlier.push_back(i);
  }
  return aliases;
}

/// Eager refuses dense tensors whose strides differ at all, even for a size of 1. It does not examine others.
bool isSameToEager(const Layout& a, const Layout& b) { return a == b || (a.addressesLike(b) && a.span() > a.numel()); }

/// The same bytes, as one-byte elements.
Layout inBytes(Layout layout) {
  for (int64_t& stride : layout.strides) stride *= layout.itemSize();
  layout.sizes.push_back(layout.itemSize());
  layout.strides.push_back(1);
  return layout;
}

/// A kernel stores whole elements of its buffer, and may change the bits of a NaN that has 16 of them.
bool canView(c10::ScalarType buffer, const OpMeta::Operand& operand) {
  c10::ScalarType dtype = c10::toRealValueType(operand.layout.dtype);
  if (dtype == buffer) return true;
  if (dtype == c10::kBool || buffer == c10::kBool) return false;
  return !operand.written ||
         (c10::elementSize(dtype) >= c10::elementSize(buffer) && buffer != c10::kHalf && buffer != c10::kBFloat16);
}

bool hasHarmfulOverlap(const TrieNode& trieNode, std::span<const Graph::Operand> operands) {
  return std::ranges::any_of(trieNode.aliases, [&](std::pair<int, int> pair) {
    const OpMeta::Operand& a = trieNode.meta->operands[pair.first];
    const OpMeta::Operand& b = trieNode.meta->operands[pair.second];
    int64_t aOffset = operands[pair.first].offset;
    int64_t bOffset = operands[pair.second].offset;
    if (a.layout.itemSize() != b.layout.itemSize())
      return mayOverlap(inBytes(a.layout), aOffset * a.layout.itemSize(), inBytes(b.layout),
                        bOffset * b.layout.itemSize());
    bool inStep = trieNode.meta->op->elementwise && a.written != b.written && a.item == b.item && aOffset == bOffset &&
                  isSameToEager(a.layout, b.layout);
    return !inStep && mayOverlap(a.layout, aOffset, b.layout, bOffset);
  });
}

}  // namespace

GraphBuilder::Outcome GraphBuilder::append(const OpMeta& meta, std::span<const Operand> operands,
                                           std::span<const int64_t> scalars,
                                           c10::function_ref<at::Generator()> generator, MakeResult makeResult) {
  size_t firstBuffer = graph_.buffers.size();
  size_t firstOperand = graph_.operands.size();
  OperandIds operandIds;
  Status status = addOperands(meta, operands, operandIds);
  std::span<const Graph::Operand> added = std::span(graph_.operands).subspan(firstOperand);
  TrieNode* trieNode = status == Status::Appended ? findTrieNode(meta, operandIds, added) : nullptr;
  if (trieNode == nullptr) {
    removeOperands(firstBuffer, firstOperand);
    return {status == Status::OtherDtype ? status : Status::Refused};
  }

  Outcome outcome{.status = status, .inputBytes = operandIds.inputBytes};
  bool inBackward = torch::autograd::get_current_graph_task_id() != -1;
  graph_.hasChecks |= meta.op->indexes;
  if (inBackward && (meta.op->indexes || graph_.backwardChecks.empty()))
    graph_.backwardChecks.push_back(static_cast<int>(graph_.nodes.size()));
  graph_.nodes.push_back({trieNode, &meta, static_cast<int>(firstOperand), static_cast<int>(graph_.buffers.size()),
                          static_cast<int>(graph_.scalars.size()), currentThread(), inBackward});
  graph_.scalars.insert(graph_.scalars.end(), scalars.begin(), scalars.end());
  count(Metric::RecordedOps);
  if (meta.philoxIncrement != 0) {
    outcome.draws = reserveDraws(generator(), meta.philoxIncrement);
    graph_.scalars.insert(graph_.scalars.end(),
                          {static_cast<int64_t>(outcome.draws.seed), static_cast<int64_t>(outcome.draws.offset)});
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!meta.operands[i].written) continue;
    LazyStorage& buffer = *graph_.buffers[added[i].buffer];
    buffer.written = true;
    if (buffer.known.any()) buffer.known = {};
    if (operands[i].tensor == nullptr) continue;
    buffer.hide(storageOf(*operands[i].tensor));
    for (uint32_t n = 0; n < meta.operands[i].versionBumps; ++n)
      operands[i].tensor->unsafeGetTensorImpl()->bump_version();
  }
  for (const OpMeta::Result& result : meta.results) {
    LazyStorage& buffer = makeResult(result);
    buffer.written = true;
    addBuffer(buffer, result.layout.dtype);
  }
  return outcome;
}

void GraphBuilder::addBuffer(LazyStorage& buffer, c10::ScalarType dtype) {
  buffer.index = static_cast<int>(graph_.buffers.size());
  buffer.dtype = c10::toRealValueType(dtype);
  graph_.buffers.push_back(&buffer);
  graph_.bytes += buffer.bytes;
}

LazyStorage* GraphBuilder::bufferFor(const Operand& operand, c10::ScalarType dtype, OperandIds& operandIds) {
  LazyStorage* buffer = operand.tensor != nullptr ? LazyStorage::of(storageOf(*operand.tensor)) : operand.buffer;
  if (buffer != nullptr && buffer->index >= 0) {
    operandIds.words.push_back(buffer->index);
    return buffer;
  }
  if (buffer == nullptr) {
    c10::StorageImpl& storage = storageOf(*operand.tensor);
    if (!LazyStorage::canAdopt(storage) && !(adoptsFileSlices_ && isSliceOfPrivateFile(storage))) return nullptr;
    buffer = &LazyStorage::adopt(storage);
    operandIds.inputBytes += buffer->bytes;
  } else if (buffer->input) {
    std::erase(watched_, buffer);
    operandIds.inputBytes += buffer->bytes;
  } else if (operand.tensor != nullptr) {
    removeUnallocated(*buffer);
  }
  addBuffer(*buffer, dtype);
  operandIds.words.push_back(buffer->input ? TrieNode::kNewInput : TrieNode::kNewUnallocated);
  return buffer;
}

GraphBuilder::Status GraphBuilder::addOperands(const OpMeta& meta, std::span<const Operand> operands,
                                               OperandIds& operandIds) {
  for (size_t i = 0; i < operands.size(); ++i) {
    const OpMeta::Operand& operand = meta.operands[i];
    const LazyStorage* buffer = bufferFor(operands[i], operand.layout.dtype, operandIds);
    if (buffer == nullptr) return Status::Refused;
    if (buffer->dtype != operand.layout.dtype && !canView(buffer->dtype, operand)) return Status::OtherDtype;
    int64_t offset = operand.span == 0 ? 0 : operands[i].offset;
    int64_t end = (offset + operand.span) * operand.layout.itemSize();
    if (end > buffer->bytes) return Status::Refused;
    if (buffer->dtype != operand.layout.dtype &&
        std::cmp_greater(end, buffer->elements() * c10::elementSize(buffer->dtype)))
      return Status::OtherDtype;
    graph_.operands.push_back({buffer->index, offset});
  }
  return Status::Appended;
}

void GraphBuilder::removeOperands(size_t buffers, size_t operands) {
  for (LazyStorage* buffer : std::span(graph_.buffers).subspan(buffers)) {
    buffer->index = -1;
    graph_.bytes -= buffer->bytes;
    if (buffer->input) {
      buffer->materialize();
    } else {
      unallocated_.push_back(buffer);
    }
  }
  graph_.buffers.resize(buffers);
  graph_.operands.resize(operands);
}

TrieNode* GraphBuilder::findTrieNode(const OpMeta& meta, const OperandIds& operandIds,
                                     std::span<const Graph::Operand> operands) {
  TrieNode* trieNode = trie_->findChild(cursor(), meta, operandIds.words);
  bool isKnown = trieNode != nullptr;
  if (!isKnown) {
    trieNode = trie_->addChild(cursor(), {.meta = &meta,
                                          .operandIds = {operandIds.words.begin(), operandIds.words.end()},
                                          .aliases = findAliases(meta, operands),
                                          .source = frontend().currentLine()});
  }
  if (hasHarmfulOverlap(*trieNode, operands)) return nullptr;
  if (isKnown) count(Metric::ReusedNodes);
  graph_.newNodes += isKnown ? 0 : 1;
  return trieNode;
}

void GraphBuilder::finishGraph() {
  // PyTorch checks for the hook and calls it in two steps, between which a storage must not change.
  frontend().exclusively([&]() BIDE_NEEDS_LOCK {
    for (size_t i = watched_.size(); i-- > 0;) {
      if (!watched_[i]->isLive()) unwatch(*watched_[i]);
    }
    for (LazyStorage* buffer : graph_.buffers) {
      // Its owner may use it and drop it with no `record_stream`.
      if (buffer->owner && buffer->memory)
        c10::impl::VirtualGuardImpl(buffer->owner->device_type()).recordDataPtrOnStream(buffer->memory, *buffer->owner);
      if (!buffer->known.any()) {
        buffer->materialize();
        continue;
      }
      KnownContents known = std::move(buffer->known);
      auto storage = buffer->isLive() ? buffer->storage().lock() : nullptr;
      buffer->materialize();
      if (!storage) continue;
      watch(*storage, std::move(known));
      TracerLock::dropLater(std::move(storage));
    }
  });
  graph_.clear();
}

void GraphBuilder::watch(c10::StorageImpl& storage, KnownContents known) {
  if (!LazyStorage::canAdopt(storage)) return;
  if (watched_.size() == kMaxWatched) unwatch(*watched_.front());
  watched_.emplace_back(&LazyStorage::adopt(storage))->known = std::move(known);
}

void GraphBuilder::unwatch(LazyStorage& buffer) {
  std::erase(watched_, &buffer);
  buffer.materialize();
}

void GraphBuilder::unwatchAll() {
  if (watched_.empty()) return;
  frontend().exclusively([&]() BIDE_NEEDS_LOCK {
    for (LazyStorage* buffer : std::exchange(watched_, {})) buffer->materialize();
  });
}

LazyStorage& GraphBuilder::allocateLazily(c10::StorageImpl& storage, int64_t bytes) {
  if (unallocated_.size() >= kMaxUnallocated) allocateAllNow();
  return *unallocated_.emplace_back(&LazyStorage::allocateLazily(storage, bytes));
}

void GraphBuilder::removeUnallocated(LazyStorage& buffer) {
  unallocated_.erase(std::ranges::find(unallocated_.rbegin(), unallocated_.rend(), &buffer).base() - 1);
}

void GraphBuilder::allocateNow(LazyStorage& buffer) {
  if (buffer.isLive()) {
    c10::StreamGuard stream(buffer.owner.value_or(graph_.stream));
    buffer.memory = allocate(graph_.stream.device(), buffer.bytes);
  }
  removeUnallocated(buffer);
  buffer.materialize();
}

void GraphBuilder::allocateAllNow() {
  while (!unallocated_.empty()) allocateNow(*unallocated_.back());
}

}  // namespace bide
