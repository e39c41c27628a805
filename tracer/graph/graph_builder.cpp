#include "tracer/graph/graph_builder.h"

#include <absl/container/flat_hash_map.h>
#include <c10/core/StreamGuard.h>

#include "tracer/ops/overlap.h"

namespace bide {
namespace {

/// A loop that only calls `empty` must not pile them up.
constexpr size_t kMostBlanks = 4096;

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

GraphBuilder::Outcome GraphBuilder::append(const Signature& signature, std::span<const Operand> operands,
                                           std::span<const int64_t> scalars,
                                           c10::function_ref<at::Generator()> generator, MakeResult makeResult) {
  size_t firstBuffer = graph_.buffers.size();
  size_t firstOperand = graph_.operands.size();
  Wiring wiring;
  Status status = addOperands(signature, operands, wiring);
  std::span<const Graph::Operand> added = std::span(graph_.operands).subspan(firstOperand);
  TrieNode* place = status == Status::Appended ? findPlace(signature, wiring, added) : nullptr;
  if (place == nullptr) {
    removeOperands(firstBuffer, firstOperand);
    return {status == Status::OtherDtype ? status : Status::Refused};
  }

  Outcome outcome{.status = status, .inputBytes = wiring.inputBytes};
  if (signature.op->indexes) graph_.checks.push_back(static_cast<int>(graph_.nodes.size()));
  graph_.nodes.push_back({place, &signature, static_cast<int>(firstOperand), static_cast<int>(graph_.buffers.size()),
                          static_cast<int>(graph_.scalars.size())});
  graph_.scalars.insert(graph_.scalars.end(), scalars.begin(), scalars.end());
  count(Metric::RecordedOps);
  if (signature.philoxIncrement != 0) {
    outcome.draws = reserveDraws(generator(), signature.philoxIncrement);
    graph_.scalars.insert(graph_.scalars.end(),
                          {static_cast<int64_t>(outcome.draws.seed), static_cast<int64_t>(outcome.draws.offset)});
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!signature.operands[i].written) continue;
    Buffer& buffer = *graph_.buffers[added[i].buffer];
    buffer.written = true;
    if (operands[i].tensor == nullptr) continue;
    buffer.hide(storageOf(*operands[i].tensor));
    for (uint32_t n = 0; n < signature.operands[i].versionBumps; ++n)
      operands[i].tensor->unsafeGetTensorImpl()->bump_version();
  }
  for (const Signature::Result& result : signature.results) {
    Buffer& buffer = makeResult(result);
    buffer.written = true;
    addBuffer(buffer, result.layout.dtype);
  }
  return outcome;
}

void GraphBuilder::addBuffer(Buffer& buffer, c10::ScalarType dtype) {
  buffer.index = static_cast<int>(graph_.buffers.size());
  buffer.dtype = dtype;
  graph_.buffers.push_back(&buffer);
}

Buffer* GraphBuilder::bufferFor(const Operand& operand, c10::ScalarType dtype, Wiring& wiring) {
  Buffer* buffer = operand.tensor != nullptr ? Buffer::of(storageOf(*operand.tensor)) : operand.buffer;
  if (buffer != nullptr && buffer->index >= 0) {
    wiring.words.push_back(buffer->index);
    return buffer;
  }
  if (buffer == nullptr) {
    c10::StorageImpl& storage = storageOf(*operand.tensor);
    if (!Buffer::canAdopt(storage) && !(adoptsFileSlices_ && isSliceOfPrivateFile(storage))) return nullptr;
    buffer = &Buffer::adopt(storage);
    wiring.inputBytes += buffer->bytes;
  } else if (operand.tensor != nullptr) {
    removeBlank(*buffer);
  }
  addBuffer(*buffer, dtype);
  wiring.words.push_back(buffer->input ? TrieNode::kNewInput : TrieNode::kNewBlank);
  return buffer;
}

GraphBuilder::Status GraphBuilder::addOperands(const Signature& signature, std::span<const Operand> operands,
                                               Wiring& wiring) {
  for (size_t i = 0; i < operands.size(); ++i) {
    const Signature::Operand& operand = signature.operands[i];
    const Buffer* buffer = bufferFor(operands[i], operand.layout.dtype, wiring);
    if (buffer == nullptr) return Status::Refused;
    if (buffer->dtype != operand.layout.dtype) return Status::OtherDtype;
    int64_t offset = operand.span == 0 ? 0 : operands[i].offset;
    if ((offset + operand.span) * operand.layout.itemSize() > buffer->bytes) return Status::Refused;
    graph_.operands.push_back({buffer->index, offset});
  }
  return Status::Appended;
}

void GraphBuilder::removeOperands(size_t buffers, size_t operands) {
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

TrieNode* GraphBuilder::findPlace(const Signature& signature, const Wiring& wiring,
                                  std::span<const Graph::Operand> operands) {
  TrieNode* place = trie_->findChild(cursor(), signature, wiring.words);
  bool isKnown = place != nullptr;
  if (!isKnown) {
    place = trie_->addChild(cursor(), {.signature = &signature,
                                       .wiring = {wiring.words.begin(), wiring.words.end()},
                                       .aliases = findAliases(signature, operands),
                                       .source = language().currentLine()});
  }
  if (hasHarmfulOverlap(*place, operands)) return nullptr;
  if (isKnown) count(Metric::ReusedNodes);
  return place;
}

void GraphBuilder::finishGraph() {
  // PyTorch checks for the hook and calls it in two steps, between which a storage must not change.
  language().exclusively([&]() BIDE_NEEDS_LOCK {
    for (Buffer* buffer : graph_.buffers) buffer->settle();
  });
  graph_.clear();
}

Buffer& GraphBuilder::promise(c10::StorageImpl& storage, int64_t bytes) {
  if (blanks_.size() >= kMostBlanks) settleBlanks();
  return *blanks_.emplace_back(&Buffer::promise(storage, bytes));
}

void GraphBuilder::removeBlank(Buffer& buffer) {
  blanks_.erase(std::ranges::find(blanks_.rbegin(), blanks_.rend(), &buffer).base() - 1);
}

void GraphBuilder::settleBlank(Buffer& buffer) {
  if (buffer.isLive()) {
    c10::StreamGuard stream(graph_.stream);
    buffer.memory = allocate(graph_.stream.device(), buffer.bytes);
  }
  removeBlank(buffer);
  buffer.settle();
}

void GraphBuilder::settleBlanks() {
  while (!blanks_.empty()) settleBlank(*blanks_.back());
}

}  // namespace bide
