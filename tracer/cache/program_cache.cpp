#include "tracer/cache/program_cache.h"

#include "runtime/capacity.h"
#include "tracer/cache/compile_policy.h"
#include "tracer/cache/to_trace.h"
#include "tracer/support/event_log.h"
#include "tracer/support/trace_dump.h"

namespace bide {
namespace {

/// Each holds its kernels in memory. The one that has gone unused for longest is dropped.
constexpr size_t kMostPrograms = 256;

std::vector<int64_t> structureOf(const Graph& graph, const Variant& variant) {
  std::vector<int64_t> key{std::ssize(graph.nodes), int64_t{variant.sizes.isGeneral()}};
  auto append = [&](absl::Span<const int64_t> words) { key.insert(key.end(), words.begin(), words.end()); };
  for (const Graph::Node& node : graph.nodes) {
    if (variant.sizes.isGeneral()) {
      append(node.signature().shapeClass->words);
    } else {
      append(node.signature().key.structure());
      append(node.signature().key.extents());
      append(node.signature().key.sizeArguments());
    }
    append(node.place->wiring);
  }
  key.insert(key.end(), variant.live.begin(), variant.live.end());
  if (variant.sizes.isGeneral()) {
    variant.sizes.appendTo(key);
  } else {
    append(variant.shape.elements);
    variant.offsets.appendTo(key);
  }
  return key;
}

/// How the graph differs from the compiled one that it follows furthest.
std::string describeNovelty(const Graph& graph, const Variant& variant) {
  if (variant.novelty != nullptr) return std::string(": ") + variant.novelty;
  auto first = std::ranges::find_if(graph.nodes, [](const Graph::Node& node) { return !node.place->wasCompiled; });
  if (first == graph.nodes.begin()) return "";
  if (first == graph.nodes.end()) {
    return graph.nodes.back().place->compiled != nullptr ? ": it stops short of an earlier one"
                                                         : ": other results than before are kept";
  }
  const TrieNode& ours = *first->place;
  std::string text = c10::str(": its op ", first - graph.nodes.begin() + 1, ", aten::", ours.signature->op->name, " (",
                              ours.source.str(), "), ");
  const TrieNode* theirs = ours.parent->compiled;
  if (theirs == nullptr) return text + "comes where an earlier one ended";
  if (theirs->signature->op != ours.signature->op) return text + "was aten::" + theirs->signature->op->name + " before";
  return text + (theirs->signature->shapeClass == ours.signature->shapeClass
                     ? "takes other tensors than before"
                     : "has other dtypes, constants, strides or sizes of 0 and 1 than before");
}

std::string describeFailure(const compiler::Trace& trace, const std::exception& error) {
  const auto* torchError = dynamic_cast<const c10::Error*>(&error);
  std::string message = std::string("bide could not compile a graph, which runs op by op instead: ") +
                        (torchError != nullptr ? torchError->what_without_backtrace() : error.what());
  try {
    return message + "\nTo see it again: irdump --stage llvm " + saveTraceTemporarily(trace).string();
  } catch (const std::exception& saving) {
    return message + "\nNor could it save the graph: " + saving.what();
  }
}

}  // namespace

std::shared_ptr<const Program> compileGraph(const Graph& graph, const compiler::Trace& trace,
                                            const Settings& settings) {
  c10::Device device = graph.stream.device();
  compiler::Target target = device.is_cuda() ? gpu::describe(device.index()) : compiler::Target();
  // A small GPU, so that small tensors take the paths that large ones take on a real one.
  if (settings.simulateGpu) target = {.kind = compiler::Target::Kind::Simulator, .processors = 4};
  target.cacheFolder = settings.cacheFolder;
  std::vector<std::shared_ptr<const EagerOp>> ops;
  for (const Graph::Node& node : graph.nodes) ops.push_back(node.signature().eager);
  return std::make_shared<Program>(trace, ops, target, device);
}

bool ProgramCache::ventures(const Graph& graph, const Variant& variant) {
  c10::Device device = graph.stream.device();
  if (!device.is_cuda() || ventures_ == compile_policy::kMostVentures ||
      !compile_policy::wouldSetPeakMemory(graph, variant, capacityOf(device)))
    return false;
  ++ventures_;
  return true;
}

std::shared_ptr<const Program> ProgramCache::programFor(const Graph& graph, const std::shared_ptr<Variant>& variant,
                                                        const Settings& settings) {
  if (settings.policy == Policy::Never || variant->hopeless) return nullptr;
  std::shared_ptr<const Program> program = variant->program.lock();
  if (!program && (settings.policy == Policy::Always || compile_policy::repaysCompiling(graph, *variant) ||
                   ventures(graph, *variant))) {
    std::vector<int64_t> structure = structureOf(graph, *variant);
    if (auto known = programs_.find(structure); known != programs_.end()) {
      program = known->second;
    } else if (settings.policy == Policy::Always || runaways_.allows(variant)) {
      program = compile(graph, *variant, settings);
    }
    if (program) programs_.try_emplace(std::move(structure), program);
    variant->program = program;
  }
  if (!program) return nullptr;
  if (graph.hasBackward && variant->sightings > compile_policy::kSteadySightings) ventures_ = 0;
  lastUse_[program.get()] = ++clock_;
  if (programs_.size() > kMostPrograms) {
    auto oldest =
        std::ranges::min_element(programs_, {}, [&](const auto& entry) { return lastUse_[entry.second.get()]; });
    lastUse_.erase(oldest->second.get());
    programs_.erase(oldest);
  }
  return program;
}

std::shared_ptr<const Program> ProgramCache::compile(const Graph& graph, Variant& variant, const Settings& settings) {
  RECORD_FUNCTION("bide::compile", c10::ArrayRef<const c10::IValue>());
  JournalEvent event(EventKind::Compile,
                     c10::str("a graph of ", graph.nodes.size(), " ops", describeNovelty(graph, variant)));
  for (const Graph::Node& node : graph.nodes) {
    node.place->wasCompiled = true;
    node.place->parent->compiled = node.place;
  }
  compiler::Trace trace = toTrace(graph, variant.live, variant, settings);
  ++variant.compiles;
  try {
    return compileGraph(graph, trace, settings);
  } catch (const std::exception& error) {
    variant.hopeless = true;
    if (!std::exchange(warned_, true)) TORCH_WARN(describeFailure(trace, error));
    return nullptr;
  }
}

}  // namespace bide
