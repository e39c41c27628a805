#include "tracer/execute/loop_bodies.h"

#include "runtime/guarded_copy.h"
#include "tracer/execute/early_launch.h"
#include "tracer/execute/self_check.h"

namespace bide {
namespace {

/// With fewer different lengths, each had better have a program of its own.
constexpr size_t kManyCounts = 4;
/// Short rounds are taken several at a time, since a run costs as much as an op or two.
constexpr int kLeastOpsInBody = 16;
/// Fewer have too little to fuse.
constexpr int kLeastOpsInStretch = 3;

/// Whether a failure could be dealt with only op by op, or the op needs another thread.
bool staysApart(const Graph& graph, const Graph::Node& node) {
  const OpInfo& op = *node.meta().op;
  return op.indexes || op.foreign || op.standsForCollective || (op.convolves && graph.stream.device().is_cuda()) ||
         std::ranges::any_of(graph.writtenBy(node), [&](int buffer) { return graph.buffers[buffer]->input; });
}

void addStretches(const Graph& graph, const Loop& loop, std::vector<Stretch>& stretches) {
  int rounds = (kLeastOpsInBody + loop.period - 1) / loop.period;
  for (int round = 0; round + rounds <= loop.rounds; round += rounds) {
    int begin = loop.first + (round * loop.period);
    for (int node = begin, end = begin + (rounds * loop.period); node <= end; ++node) {
      if (node < end && !staysApart(graph, graph.nodes[node])) continue;
      if (node - begin >= kLeastOpsInStretch) stretches.push_back({begin, node});
      begin = node + 1;
    }
  }
}

}  // namespace

/// Some nodes of a graph, as a graph of their own. Its inputs borrow the memory that the other's buffers have by now.
class LoopBodies::Excerpt {
 public:
  Excerpt(const Graph& whole, const Shortcuts::Task& task) : whole_(whole), task_(task) { graph.stream = whole.stream; }
  Excerpt(const Excerpt&) = delete;
  Excerpt& operator=(const Excerpt&) = delete;
  ~Excerpt() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    for (LazyStorage* buffer : graph.buffers) buffer->materialize();
  }

  void add(int index, Trie& trie) BIDE_NEEDS_LOCK {
    const Graph::Node& original = whole_.nodes[index];
    const OpMeta& meta = original.meta();
    Graph::Node node = original;
    node.firstOperand = static_cast<int>(graph.operands.size());
    c10::SmallVector<int64_t, 8> ids;
    for (const OpMeta::Operand* operand = meta.operands.data(); auto [outer, offset] : whole_.operandsOf(original)) {
      auto known = numbers_.find(outer);
      LazyStorage& buffer = known != numbers_.end() ? *graph.buffers[known->second] : addBuffer(outer);
      // A buffer has the dtype of its first use in the whole graph, which the path does not show.
      ids.push_back(known != numbers_.end() ? buffer.index
                                            : ~((2 * static_cast<int64_t>(buffer.dtype)) + int64_t{buffer.input}));
      buffer.written |= operand++->written;
      graph.operands.push_back({buffer.index, offset});
    }
    node.firstResult = static_cast<int>(graph.buffers.size());
    for (int i = 0; i < std::ssize(meta.results); ++i) addBuffer(original.firstResult + i).written = true;
    node.firstScalar = static_cast<int>(graph.scalars.size());
    std::ranges::copy(whole_.scalarsOf(index), std::back_inserter(graph.scalars));

    TrieNode& parent = graph.nodes.empty() ? *trie.root() : *graph.nodes.back().trieNode;
    node.trieNode = trie.findChild(parent, meta, ids);
    if (node.trieNode == nullptr) {
      node.trieNode = trie.addChild(
          parent, {.meta = &meta, .operandIds = {ids.begin(), ids.end()}, .source = original.trieNode->source});
    }
    graph.nodes.push_back(node);
  }

  /// An input that is only read counts as live, so that the last round to read it is like the others.
  std::vector<bool> liveness() const {
    std::vector<bool> live;
    live.reserve(graph.buffers.size());
    for (const LazyStorage* buffer : graph.buffers)
      live.push_back((buffer->input && !buffer->written) || task_.isNeededLater(originals_[buffer->index]));
    return live;
  }

  void takeResults(Run& run, const std::vector<bool>& live) const {
    for (const LazyStorage* buffer : graph.buffers) {
      if (buffer->written && !buffer->input && live[buffer->index])
        task_.memory[originals_[buffer->index]] = run.takeResult(buffer->index);
    }
  }

  Graph graph;

 private:
  LazyStorage& addBuffer(int outer) BIDE_NEEDS_LOCK {
    const LazyStorage& original = *whole_.buffers[outer];
    LazyStorage& buffer = LazyStorage::temporary(graph.stream.device_type(), original.bytes);
    buffer.index = numbers_[outer] = static_cast<int>(graph.buffers.size());
    buffer.dtype = original.dtype;
    buffer.input = static_cast<bool>(task_.memory[outer]);
    if (buffer.input) buffer.memory = {task_.memory[outer].get(), graph.stream.device()};
    graph.buffers.push_back(&buffer);
    graph.bytes += buffer.bytes;
    originals_.push_back(outer);
    return buffer;
  }

  const Graph& whole_;
  const Shortcuts::Task& task_;
  /// The number here of each buffer of the whole graph, and the other way round.
  absl::flat_hash_map<int, int> numbers_;
  std::vector<int> originals_;
};

std::span<const Stretch> LoopBodies::stretchesOf(const Graph& graph) {
  auto [entry, isNew] = loops_.try_emplace(graph.nodes.back().trieNode);
  if (isNew) {
    entry->second = findLoops(graph);
    absl::flat_hash_map<size_t, int> rounds;
    for (const Loop& loop : entry->second) rounds[loop.identity] += loop.rounds;
    for (auto [identity, count] : rounds) roundCounts_[identity].insert(count);
  }
  stretches_.clear();
  for (const Loop& loop : entry->second) {
    if (roundCounts_[loop.identity].size() >= kManyCounts) addStretches(graph, loop, stretches_);
  }
  return stretches_;
}

bool LoopBodies::run(const Graph& graph, const Shortcuts::Task& task, const Settings& settings) {
  if (trie_->isFull()) {
    trie_ = std::make_unique<Trie>();
    specializations_ = {};
  }
  Excerpt body(graph, task);
  for (int node : task.nodes) body.add(node, *trie_);
  std::shared_ptr<Specialization> specialization =
      specializations_.find(body.graph, body.liveness(), settings, /*interrupted=*/false);
  std::shared_ptr<const Program> program = cache_.programFor(body.graph, specialization, settings);
  if (!program) return false;
  if (settings.check) checkProgram(body.graph, *specialization, program, settings);
  BoundRun bound(program);
  bound.catchUp(body.graph);
  fitRun(bound.run, body.graph, *specialization);
  if (settings.guard) bound.run.guardBuffers();
  try {
    bound.run.advance(program->plan.steps.size(), graph.stream);
  } catch (const Overrun&) {
    throw;
  } catch (const std::exception&) {
    // Op by op, the failure is found at its own op.
    if (bound.run.stepsTaken() < program->firstInputWrite) return false;
    throw;
  }
  body.takeResults(bound.run, specialization->live);
  return true;
}

void LoopBodies::sweep(OpMetaCache::Set& kept) {
  trie_->addMetasTo(kept);
  specializations_.sweep(kept);
}

void LoopBodies::forgetPaths() {
  loops_.clear();
  roundCounts_.clear();
  trie_ = std::make_unique<Trie>();
  specializations_ = {};
  cache_.forgetPaths();
}

}  // namespace bide
