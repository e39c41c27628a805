#include "tracer/execute/deferred_errors.h"

namespace bide {
namespace {

uint64_t bitOf(size_t check) { return uint64_t{1} << (check % 64); }

/// The live storages that depend on any of `nodes`, with a bit for each of those.
std::vector<std::pair<WeakStorage, uint64_t>> dependents(const Graph& graph, std::span<const int> nodes) {
  std::vector<uint64_t> ofNode(graph.nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) ofNode[nodes[i]] |= bitOf(i);
  std::vector<uint64_t> ofBuffer(graph.buffers.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const Graph::Operand& operand : graph.operandsOf(graph.nodes[i])) ofNode[i] |= ofBuffer[operand.buffer];
    for (int buffer : graph.writtenBy(graph.nodes[i])) ofBuffer[buffer] |= ofNode[i];
  }
  std::vector<std::pair<WeakStorage, uint64_t>> result;
  for (const LazyStorage* buffer : graph.buffers) {
    if (ofBuffer[buffer->index] != 0 && buffer->isLive())
      result.emplace_back(buffer->storage(), ofBuffer[buffer->index]);
  }
  return result;
}

std::exception_ptr badIndex(const OpInfo& op, SourceLine source) {
  if (op.badIndexMessage != nullptr)
    return std::make_exception_ptr(c10::ValueError(c10::str(op.badIndexMessage, ", called at ", source.str())));
  return std::make_exception_ptr(
      c10::IndexError("index out of range in aten::" + op.name + ", called at " + source.str()));
}

}  // namespace

void DeferredErrors::add(std::exception_ptr error, std::vector<WeakStorage> poisoned) {
  errors_.push_back({.exception = std::move(error), .poisoned = std::move(poisoned), .badIndex = false});
}

void DeferredErrors::add(std::exception_ptr error, const Graph& graph, int node) {
  std::vector<WeakStorage> poisoned;
  for (auto& [storage, bits] : dependents(graph, {&node, 1})) poisoned.push_back(std::move(storage));
  add(std::move(error), std::move(poisoned));
}

void DeferredErrors::addBadIndex(const Graph& graph, int node) {
  add(badIndex(*graph.nodes[node].meta().op, graph.nodes[node].trieNode->source), graph, node);
  errors_.back().badIndex = true;
}

void DeferredErrors::watch(const Graph& graph, ErrorFlags flags, std::span<const int> nodes) {
  bool finished = graph.stream.device_type() == c10::kCPU;
  if (flags.data() == nullptr || (finished && !flags.any())) return;
  Watch& watch = watches_.emplace_back(Watch{.flags = std::move(flags), .results = dependents(graph, nodes)});
  for (int node : nodes) watch.checks.push_back({graph.nodes[node].meta().op, graph.nodes[node].trieNode->source});
  if (!finished) watch.done.emplace(graph.stream.device_type()).record(graph.stream);
  collect(/*wait=*/false);
  // The flags must outlast the kernels that may set them.
  while (!watches_.empty() && watches_.front().done->query() && !watches_.front().flags.any()) watches_.pop_front();
}

void DeferredErrors::noteUse() {
  collect(/*wait=*/false);
  for (auto watch = watches_.rbegin(); watch != watches_.rend() && !watch->used; ++watch) {
    watch->used = std::ranges::any_of(watch->results, [](const auto& result) { return !result.first.expired(); });
  }
}

void DeferredErrors::collect(bool wait) {
  std::erase_if(watches_, [&](Watch& watch) {
    if (!wait && !watch.flags.any()) return false;
    if (watch.done) watch.done->synchronize();
    for (size_t check = 0; check < watch.checks.size(); ++check) {
      if (!watch.flags.failed(check)) continue;
      Error& error =
          errors_.emplace_back(Error{.exception = badIndex(*watch.checks[check].op, watch.checks[check].source),
                                     .badIndex = true,
                                     .spread = watch.used});
      for (const auto& [storage, bits] : watch.results) {
        if ((bits & bitOf(check)) != 0) error.poisoned.push_back(storage);
      }
    }
    return true;
  });
}

void DeferredErrors::raiseIf(c10::function_ref<bool(const Error&)> matches) {
  std::erase_if(errors_, [](const Error& error) {
    return !error.spread && std::ranges::all_of(error.poisoned, &WeakStorage::expired);
  });
  auto found = std::ranges::find_if(errors_, matches);
  if (found == errors_.end()) return;
  std::exception_ptr exception = found->exception;
  // One mistake often trips several checks, such as those of an op and of its backward.
  std::erase_if(errors_, matches);
  std::rethrow_exception(exception);
}

void DeferredErrors::raiseFor(const c10::StorageImpl* storage) {
  if (empty()) return;
  collect(/*wait=*/false);
  raiseIf([&](const Error& error) {
    return error.spread ||
           std::ranges::find(error.poisoned, storage, &WeakStorage::_unsafe_get_target) != error.poisoned.end();
  });
}

void DeferredErrors::raiseFailures() {
  raiseIf([](const Error& error) { return !error.badIndex; });
}

void DeferredErrors::raiseAll() {
  collect(/*wait=*/true);
  raiseIf([](const Error&) { return true; });
}

}  // namespace bide
