#include "tracer/execute/run_ahead.h"

#include <ranges>

#include "runtime/base/simulated_streams.h"
#include "runtime/capacity.h"
#include "tracer/ops/index_check.h"

namespace bide {
namespace {

/// A shorter graph ends before the thread has woken.
constexpr size_t kMinNodes = 16;
/// Unrelated graphs often share their first few nodes.
constexpr size_t kNodesToTell = 8;
constexpr size_t kNodesPerVisit = 4;
/// A graph that takes more than this share of the device's memory waits for its kernels, and may fit only if compiled.
constexpr int64_t kCapacityDivisor = 16;
/// Finding the dropped buffers takes a look at all that are held.
constexpr int64_t kBytesBetweenLooks = int64_t{16} << 20;
constexpr int64_t kLeastInputToFree = int64_t{1} << 20;

int64_t maxBytesOn(c10::Device device) { return capacityOf(device) / kCapacityDivisor; }

}  // namespace

void RunAhead::notePath(const Graph& graph, bool sizesChange) {
  auto suits = [&] {
    std::vector<const EagerOp*> ops;
    ops.reserve(graph.nodes.size());
    for (const Graph::Node& node : graph.nodes) ops.push_back(node.meta().eager.get());
    return graph.bytes <= maxBytesOn(graph.stream.device()) && !differInSettings(ops);
  };
  bool runsAhead = sizesChange && graph.nodes.size() >= kMinNodes && suits();
  for (const Graph::Node& node : graph.nodes) node.trieNode->runsAhead = runsAhead;
}

void RunAhead::noteProgram(const Graph& graph) {
  for (const Graph::Node& node : graph.nodes) node.trieNode->hasProgram = true;
}

bool RunAhead::isDue(const Graph& graph) {
  const TrieNode& last = *graph.nodes.back().trieNode;
  return last.runsAhead && !last.hasProgram && graph.nodes.size() >= kNodesToTell;
}

RunAhead::RunAhead(c10::Stream stream, bool simulates)
    : thread_(&LaunchThread::get()), simulates_(simulates), maxBytes_(maxBytesOn(stream.device())) {
  thread_->start(*this, stream);
}

RunAhead::~RunAhead() {
  if (thread_ != nullptr) thread_->stop();
}

void RunAhead::follow(const Graph& graph) {
  size_t first = tasks_.size();
  // Collectives keep their place in the flush, where all ranks issue them in one order.
  if (graph.nodes.size() >= first + kNodesPerVisit && graph.bytes <= maxBytes_) {
    while (tasks_.size() < graph.nodes.size() && !graph.nodes[tasks_.size()].meta().op->standsForCollective)
      addTask(graph);
    if (tasks_.size() == graph.nodes.size() && graph.bytes >= bytesAtLastLook_ + kBytesBetweenLooks)
      freeDropped(graph, first);
  }
  if (tasks_.size() != first || thread_->awaitsCaller()) thread_->allow(tasks_.size());
}

void RunAhead::addTask(const Graph& graph) {
  while (slots_.size() < graph.buffers.size()) {
    const LazyStorage& buffer = *graph.buffers[slots_.size()];
    slots_.push_back({buffer.memory.get(), buffer.bytes, {}});
    if (!buffer.input || buffer.bytes >= kLeastInputToFree) held_.push_back(buffer.index);
  }
  lastUses_.resize(slots_.size());
  size_t index = tasks_.size();
  const Graph::Node& node = graph.nodes[index];
  Task& before = tasks_.empty() ? start_ : tasks_.back();
  Task& task = tasks_.emplace_back();
  task.meta = &node.meta();
  task.canRunAgain = !task.meta->op->foreign;
  isReversible_ &= task.canRunAgain;
  for (const OpMeta::Operand* operand = task.meta->operands.data(); auto [buffer, offset] : graph.operandsOf(node)) {
    task.operands.emplace_back(&slots_[buffer], offset);
    lastUses_[buffer] = index;
    task.canRunAgain &= !operand->written;
    isReversible_ &= !(operand++->written && graph.buffers[buffer]->input);
  }
  for (size_t i = 0; i < task.meta->results.size(); ++i) {
    task.results.push_back(&slots_[node.firstResult + i]);
    lastUses_[node.firstResult + i] = index;
  }
  std::ranges::copy(graph.scalarsOf(index), std::back_inserter(task.scalars));
  before.next = &task;
}

/// Changes only what the thread has not been allowed to reach.
void RunAhead::freeDropped(const Graph& graph, size_t firstNewTask) {
  bytesAtLastLook_ = graph.bytes;
  std::erase_if(held_, [&](int index) {
    LazyStorage& buffer = *graph.buffers[index];
    size_t after = std::max(lastUses_[index] + 1, firstNewTask);
    if (after == tasks_.size() || buffer.keepAlive || buffer.isLive()) return false;
    if (buffer.input) slots_[index].owned = std::exchange(buffer.memory, {});
    isReversible_ &= !buffer.input;
    tasks_[after].freedBefore.push_back(&slots_[index]);
    return true;
  });
}

HeadStart RunAhead::finish(const Graph& graph) {
  // Libraries keep their plans by thread, so an op had better not run now here and now there.
  thread_->await(tasks_.size());
  std::exchange(thread_, nullptr)->stop();
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].owned) graph.buffers[i]->memory = std::move(slots_[i].owned);
  }
  return {static_cast<int>(taken_), failure_};
}

bool RunAhead::touchesGlobalState(size_t /*step*/) const {
  const EagerOp& op = *lastTaken_->next->meta->eager;
  // A matmul in place could not be put right if a setting changed under it.
  return op.touchesGlobalState() || (op.callsLibrary && op.results.empty());
}

void RunAhead::advance(size_t end, c10::Stream stream) {
  while (taken_ < end) {
    if (simulates_) simulated::beginLaunch(stream.id());
    take(*lastTaken_->next, stream.device());
    lastTaken_ = lastTaken_->next;
    count(Metric::OpsAhead);
    ++taken_;
  }
}

/// The flush tries again whatever has failed and has changed nothing.
void RunAhead::take(Task& task, c10::Device device) {
  const OpMeta& meta = *task.meta;
  for (Slot* slot : task.freedBefore) slot->owned.clear();
  auto own = [](Slot& slot, c10::DataPtr memory) { slot.address = (slot.owned = std::move(memory)).get(); };
  Tensors operands;
  for (const OpMeta::Operand* operand = meta.operands.data(); auto [slot, offset] : task.operands) {
    if (slot->address == nullptr && slot->bytes != 0) own(*slot, allocate(device, slot->bytes));
    operands.push_back(tensorOver(slot->address, slot->bytes, device, operand++->layout, offset));
  }
  if (hasBadIndex(meta, operands)) throw BadIndex();
  try {
    Tensors results = meta.eager->call(operands, task.scalars.data(), device, task.canRunAgain);
    for (size_t i = 0; i < results.size(); ++i) {
      const OpMeta::Result& result = meta.results[i];
      own(*task.results[i], takeMemory(results[i], result.bytes, result.layout, result.offset));
    }
  } catch (const SettingsChanged&) {
    throw;
  } catch (const std::exception&) {
    if (!task.canRunAgain) failure_ = std::current_exception();
    throw;
  }
}

}  // namespace bide
