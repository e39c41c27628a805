#include "tracer/cache/program_cache.h"

#include "runtime/capacity.h"
#include "tracer/cache/background_compile.h"
#include "tracer/cache/compile_policy.h"
#include "tracer/cache/to_trace.h"
#include "tracer/support/event_log.h"
#include "tracer/support/trace_dump.h"

namespace bide {
namespace {

/// Each holds its kernels in memory. The one that has gone unused for longest is dropped.
constexpr size_t kMaxPrograms = 256;

std::vector<int64_t> structureOf(const Graph& graph, const Specialization& specialization) {
  std::vector<int64_t> key{std::ssize(graph.nodes), int64_t{specialization.sizes.isSymbolic()}};
  auto append = [&](absl::Span<const int64_t> words) { key.insert(key.end(), words.begin(), words.end()); };
  for (const Graph::Node& node : graph.nodes) {
    if (specialization.sizes.isSymbolic()) {
      append(node.meta().shapeClass->words);
    } else {
      append(node.meta().key.structure());
      append(node.meta().key.extents());
      append(node.meta().key.sizeArguments());
    }
    append(node.trieNode->operandIds);
  }
  key.insert(key.end(), specialization.live.begin(), specialization.live.end());
  key.push_back(std::ssize(graph.backwardChecks));
  key.insert(key.end(), graph.backwardChecks.begin(), graph.backwardChecks.end());
  if (specialization.sizes.isSymbolic()) {
    specialization.sizes.appendTo(key);
  } else {
    append(specialization.shape.elements);
    specialization.offsets.appendTo(key);
  }
  return key;
}

/// How the graph differs from the compiled one that it follows furthest.
std::string describeRecompile(const Graph& graph, const Specialization& specialization) {
  if (specialization.recompileReason != nullptr) return std::string(": ") + specialization.recompileReason;
  auto first = std::ranges::find_if(graph.nodes, [](const Graph::Node& node) { return !node.trieNode->wasCompiled; });
  if (first == graph.nodes.begin()) return "";
  if (first == graph.nodes.end()) {
    return graph.nodes.back().trieNode->compiled != nullptr ? ": it stops short of an earlier one"
                                                            : ": other results than before are kept";
  }
  const TrieNode& ours = *first->trieNode;
  std::string text = c10::str(": its op ", first - graph.nodes.begin() + 1, ", aten::", ours.meta->op->name, " (",
                              ours.source.str(), "), ");
  const TrieNode* theirs = ours.parent->compiled;
  if (theirs == nullptr) return text + "comes where an earlier one ended";
  if (theirs->meta->op != ours.meta->op) return text + "was aten::" + theirs->meta->op->name + " before";
  return text + (theirs->meta->shapeClass == ours.meta->shapeClass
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

compiler::Target targetOf(const Graph& graph, const Settings& settings) {
  c10::Device device = graph.stream.device();
  compiler::Target target = device.is_cuda() ? gpu::describe(device.index()) : compiler::Target();
  target.memoryBytes = capacityOf(device);
  // A small GPU, so that small tensors take the paths that large ones take on a real one.
  if (settings.simulateGpu) target = {.kind = compiler::Target::Kind::Simulator, .smCount = 4, .memoryBytes = 64 << 20};
  if (settings.generatesMatmuls == Policy::Always) target.matmuls = compiler::Target::Matmuls::All;
  if (settings.generatesMatmuls == Policy::Never) target.matmuls = compiler::Target::Matmuls::None;
  target.allowsWgmma = settings.allowsWgmma;
  target.cacheFolder = settings.cacheFolder;
  return target;
}

std::shared_ptr<const Program> load(const Graph& graph, const compiler::Trace& trace, compiler::Plan plan,
                                    const Settings& settings) {
  std::vector<std::shared_ptr<const EagerOp>> ops;
  for (const Graph::Node& node : graph.nodes) ops.push_back(node.meta().eager);
  return std::make_shared<Program>(trace, std::move(plan), ops, targetOf(graph, settings), graph.stream.device(),
                                   graph.backwardChecks);
}

}  // namespace

std::shared_ptr<const Program> compileGraph(const Graph& graph, const compiler::Trace& trace,
                                            const Settings& settings) {
  return load(graph, trace, compiler::compile(trace, targetOf(graph, settings)), settings);
}

bool ProgramCache::compilesSpeculatively(const Graph& graph, const Specialization& specialization) {
  c10::Device device = graph.stream.device();
  if (!device.is_cuda()) return false;
  if (compile_policy::mayFitOnlyIfCompiled(graph, specialization, capacityOf(device))) return true;
  if (speculativeCompiles_ == compile_policy::kMaxSpeculativeCompiles ||
      !compile_policy::wouldSetPeakMemory(graph, specialization, capacityOf(device)))
    return false;
  ++speculativeCompiles_;
  return true;
}

ProgramCache::Wish ProgramCache::wishFor(const Graph& graph, const Specialization& specialization,
                                         const Settings& settings) {
  if (settings.policy != Policy::Auto) return Wish::Now;
  Wish wish = Wish::None;
  if (specialization.compiling) {
    if (budget_.isInPlainLoop(specialization) || budget_.secondsWorked() >= specialization.compiling->due())
      wish = Wish::Now;
  } else if (compile_policy::isWorthCompiling(graph, specialization) && budget_.affords(graph, specialization)) {
    // A CPU scope has no core to spare.
    bool waits = !usesBackground_ || !settings.runsGpuKernels() || budget_.isInPlainLoop(specialization) ||
                 budget_.goesUnnoticed(graph);
    wish = waits ? Wish::Now : Wish::InBackground;
  }
  return wish == Wish::Now || compilesSpeculatively(graph, specialization) ? Wish::Now : wish;
}

std::shared_ptr<const Program> ProgramCache::programFor(const Graph& graph,
                                                        const std::shared_ptr<Specialization>& specialization,
                                                        const Settings& settings) {
  bool isAuto = settings.policy == Policy::Auto;
  if (isAuto) budget_.earn(graph, *specialization);
  if (settings.policy == Policy::Never || specialization->uncompilable) return nullptr;
  std::shared_ptr<const Program> program = specialization->program.lock();
  if (Wish wish = program ? Wish::None : wishFor(graph, *specialization, settings); wish != Wish::None) {
    std::vector<int64_t> structure = structureOf(graph, *specialization);
    if (auto known = programs_.find(structure); known != programs_.end()) {
      program = known->second;
      specialization->compiling.reset();
    } else if (!isAuto || specialization->compiling || recompileLimit_.allows(specialization)) {
      if (isAuto && !specialization->compiling) budget_.spend(graph, *specialization);
      if (wish == Wish::Now) {
        program = compile(graph, *specialization, settings);
      } else {
        specialization->compiling =
            std::make_shared<BackgroundCompile>(toTrace(graph, specialization->live, *specialization, settings),
                                                targetOf(graph, settings), budget_.bookBackground(graph));
      }
    }
    if (program) programs_.try_emplace(std::move(structure), program);
    specialization->program = program;
  }
  if (!program) return nullptr;
  if (graph.hasBackward && specialization->hitCount > compile_policy::kSteadyHits) speculativeCompiles_ = 0;
  lastUse_[program.get()] = ++clock_;
  if (programs_.size() > kMaxPrograms) {
    auto oldest =
        std::ranges::min_element(programs_, {}, [&](const auto& entry) { return lastUse_[entry.second.get()]; });
    lastUse_.erase(oldest->second.get());
    programs_.erase(oldest);
  }
  return program;
}

std::shared_ptr<const Program> ProgramCache::compile(const Graph& graph, Specialization& specialization,
                                                     const Settings& settings) {
  RECORD_FUNCTION("bide::compile", c10::ArrayRef<const c10::IValue>());
  TimedEvent event(EventKind::Compile,
                   c10::str(noun_, " of ", graph.nodes.size(), " ops", describeRecompile(graph, specialization)));
  for (const Graph::Node& node : graph.nodes) {
    node.trieNode->wasCompiled = true;
    node.trieNode->parent->compiled = node.trieNode;
  }
  std::shared_ptr<const BackgroundCompile> begun = std::exchange(specialization.compiling, nullptr);
  compiler::Trace trace = begun ? begun->trace() : toTrace(graph, specialization.live, specialization, settings);
  ++specialization.compiles;
  try {
    return begun ? load(graph, trace, begun->plan(), settings) : compileGraph(graph, trace, settings);
  } catch (const std::exception& error) {
    specialization.uncompilable = true;
    if (!std::exchange(warned_, true)) TORCH_WARN(describeFailure(trace, error));
    return nullptr;
  }
}

}  // namespace bide
