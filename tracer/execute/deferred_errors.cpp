#include "tracer/execute/deferred_errors.h"

#include <c10/core/StreamGuard.h>

namespace bide {
namespace {

uint64_t bitOf(size_t check) { return uint64_t{1} << (check % 64); }

/// Which buffers a backward pass made.
std::vector<bool> gradientsOf(const Graph& graph) {
  std::vector<bool> isGradient(graph.buffers.size());
  for (size_t i = graph.nodes.size(); graph.hasBackward && i-- > 0;) {
    for (int buffer : graph.writtenBy(graph.nodes[i])) isGradient[buffer] = graph.nodes[i].inBackward;
  }
  return isGradient;
}

std::exception_ptr badIndexError(const OpInfo& op, SourceLine source) {
  if (op.badIndexMessage != nullptr) {
    std::string message = c10::str(op.badIndexMessage, ", called at ", source.str());
    return op.raisesRuntimeError ? std::make_exception_ptr(c10::Error(message))
                                 : std::make_exception_ptr(c10::ValueError(message));
  }
  return std::make_exception_ptr(
      c10::IndexError("index out of range in aten::" + op.name + ", called at " + source.str()));
}

std::string messageOf(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace

std::exception_ptr badIndexError(const Graph::Node& node) {
  return badIndexError(*node.meta().op, node.trieNode->source);
}

void DeferredErrors::add(Error error) {
  unsettled_ = true;
  auto earlier = std::ranges::find(errors_, error.thread, &Error::thread);
  if (earlier == errors_.end()) return errors_.push_back(std::move(error));
  earlier->position = std::min(earlier->position, error.position);
}

void DeferredErrors::add(std::exception_ptr error, const Graph& graph, int node) {
  add({std::move(error), graph.nodes[node].thread, graph.firstPosition + node});
}

void DeferredErrors::poison(const Graph& graph, const std::vector<bool>& buffers) {
  std::vector<bool> isGradient = gradientsOf(graph);
  for (const LazyStorage* buffer : graph.buffers) {
    if (!buffers[buffer->index] || !buffer->isLive()) continue;
    poisoned_.try_emplace(buffer->storage()._unsafe_get_target(),
                          Result{buffer->storage(), graph.stream, isGradient[buffer->index]});
    unsettled_ = true;
  }
}

void DeferredErrors::watch(const Graph& graph, const Program& program, ErrorFlags flags) {
  // The flags must outlast the kernels that may set them.
  auto hasPassed = [](const Watch& watch) { return (!watch.done || watch.done->query()) && !watch.flags.any(); };
  if (flags.data() == nullptr) return;
  while (!watches_.empty() && hasPassed(watches_.front())) watches_.pop_front();
  Watch& watch = watches_.emplace_back(Watch{.flags = std::move(flags)});
  watch.isUndecided = watch.flags.isUnderWay();
  std::vector<uint64_t> ofNode(watch.isUndecided ? graph.nodes.size() : 0);
  for (size_t check = 0; check < program.plan.checks.size(); ++check) {
    int number = program.plan.checks[check];
    const Graph::Node& node = graph.nodes[number];
    bool isAwaited = program.checks.isAwaited[check];
    watch.checks.push_back(
        {node.meta().op, node.trieNode->source, node.thread, graph.firstPosition + number, isAwaited});
    if (isAwaited && watch.isUndecided) ofNode[number] |= bitOf(check);
  }
  if (graph.stream.device_type() != c10::kCPU) watch.done.emplace(graph.stream.device_type()).record(graph.stream);
  if (!watch.isUndecided) return;

  std::vector<uint64_t> ofBuffer(graph.buffers.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const Graph::Operand& operand : graph.operandsOf(graph.nodes[i])) ofNode[i] |= ofBuffer[operand.buffer];
    for (int buffer : graph.writtenBy(graph.nodes[i])) ofBuffer[buffer] |= ofNode[i];
  }
  std::vector<bool> isGradient = gradientsOf(graph);
  for (const LazyStorage* buffer : graph.buffers) {
    if (ofBuffer[buffer->index] == 0 || buffer->input || !buffer->isLive()) continue;
    watch.results.try_emplace(
        buffer->storage()._unsafe_get_target(),
        Result{buffer->storage(), graph.stream, isGradient[buffer->index], ofBuffer[buffer->index]});
  }
}

bool DeferredErrors::hasFailed(ThreadId thread) const {
  return std::ranges::any_of(errors_, [&](const Error& error) { return mayBeSameThread(error.thread, thread); });
}

bool DeferredErrors::isPoisoned(const c10::StorageImpl* storage) const { return poisoned_.contains(storage); }

void DeferredErrors::poll(const Graph& pending) {
  std::erase_if(watches_, [&](Watch& watch) {
    if (!watch.flags.any()) return false;
    if (watch.done) watch.done->synchronize();
    uint64_t failed = 0;
    for (size_t i = 0; i < watch.checks.size(); ++i) {
      const Watch::Check& check = watch.checks[i];
      if (!watch.flags.failed(i)) continue;
      failed |= bitOf(i);
      add({badIndexError(*check.op, check.source), check.thread,
           check.isAwaited ? check.position : pending.firstPosition});
    }
    for (const auto& [storage, result] : watch.results) {
      if ((result.checks & failed) != 0) poisoned_.try_emplace(storage, result);
    }
    return true;
  });
}

void DeferredErrors::decide(Watch& watch) {
  watch.flags.await();
  watch.isUndecided = false;
  if (!watch.flags.any()) watch.results.clear();
}

void DeferredErrors::awaitChecksOf(const c10::StorageImpl* storage, const Graph& pending) {
  for (Watch& watch : watches_) {
    if (!watch.isUndecided || !watch.results.contains(storage)) continue;
    decide(watch);
    if (watch.flags.any()) return poll(pending);
  }
}

void DeferredErrors::awaitChecksBefore(const Graph& pending, const std::vector<bool>& live) {
  if (std::ranges::any_of(watches_, &Watch::isUndecided)) {
    bool updates = pending.updatesInputs(live);
    for (Watch& watch : watches_) {
      auto dependsOnWatch = [&](const LazyStorage* buffer) {
        return buffer->input && watch.results.contains(buffer->storage()._unsafe_get_target());
      };
      if (watch.isUndecided && (updates || std::ranges::any_of(pending.buffers, dependsOnWatch))) decide(watch);
    }
  }
  poll(pending);
}

void DeferredErrors::awaitAll(const Graph& pending) {
  for (const Watch& watch : watches_) {
    if (watch.done) watch.done->synchronize();
  }
  poll(pending);
  watches_.clear();
}

bool DeferredErrors::isSureToBeSound() {
  watches_.remove_if([](const Watch& watch) {
    if (watch.done) watch.done->synchronize();
    return !watch.flags.any();
  });
  return empty() && !unsettled_;
}

void DeferredErrors::discardPoisoned() {
  unsettled_ = false;
  for (const auto& [address, result] : std::exchange(poisoned_, {})) {
    c10::intrusive_ptr<c10::StorageImpl> storage = result.storage.lock();
    if (!storage) continue;
    void* memory = storage->_mutable_data_ptr_no_checks().get();
    auto bytes = static_cast<int64_t>(storage->nbytes());
    if (result.isGradient && memory != nullptr) {
      // Eager would have left it unset, and the next pass may add to it.
      CleanDispatch clean;
      c10::StreamGuard stream(result.stream);
      tensorOver(memory, bytes, storage->device(), {c10::kByte, {bytes}, {1}}, 0).zero_();
    } else if (bytes != 0) {
      storage->release_data_and_set_meta_custom_data_ptr_error_msg_(
          "bide: this tensor has no values, since an op that it depends on failed" +
          (errors_.empty() ? "" : ": " + messageOf(errors_.back().exception)));
    }
    TracerLock::dropLater(std::move(storage));
  }
}

void DeferredErrors::raise() {
  auto own =
      std::ranges::find_if(errors_, [](const Error& error) { return mayBeSameThread(error.thread, currentThread()); });
  if (own == errors_.end()) return;
  Error error = std::move(*own);
  errors_.erase(own);
  TracerLock::runLater([position = error.position] { frontend().onLateError(position); });
  std::rethrow_exception(error.exception);
}

void DeferredErrors::abandon() {
  for (const Error& error : std::exchange(errors_, {}))
    TORCH_WARN("bide: an op of another thread failed, and the scope has ended: ", messageOf(error.exception));
}

}  // namespace bide
