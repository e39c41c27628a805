#include "tracer/program_cache.h"

#include "tracer/dump.h"
#include "tracer/journal.h"
#include "tracer/to_trace.h"

namespace bide {
namespace {

constexpr size_t kMostVariantsOfPath = 16;
constexpr size_t kMostStoredOperands = 2'000'000;
constexpr size_t kMostPrograms = 256;
constexpr int kMostCompilesOfVariant = 8;

/// The policy `auto`. It looks only at the program, so that runs reproduce.
bool repaysCompiling(const Graph& graph, const Variant& variant) {
  constexpr size_t kManyNodes = 8;
  constexpr double kManyBytes = 1 << 20;
  if (graph.nodes.size() < 2) return false;
  double bytes = 0;
  for (const Graph::Node& node : graph.nodes) {
    if (!node.signature().op->library) bytes += static_cast<double>(node.signature().bytesMoved);
  }
  if (variant.sightings >= (graph.nodes.size() >= kManyNodes || bytes >= kManyBytes ? 2 : 3)) return true;
  // What eager moves in the time that a kernel takes to compile. Fusion leaves fewer kernels than there are signatures.
  double bytesPerKernel = graph.stream.device_type() == c10::kCPU ? 1e9 : 1e11;
  if (bytes < bytesPerKernel) return false;
  absl::flat_hash_set<const Signature*> distinct;
  for (const Graph::Node& node : graph.nodes) distinct.insert(&node.signature());
  return bytes > bytesPerKernel * static_cast<double>(distinct.size());
}

std::vector<int64_t> structureOf(const Graph& graph, const Variant& variant) {
  std::vector<int64_t> key{std::ssize(graph.nodes)};
  for (const Graph::Node& node : graph.nodes) {
    key.insert(key.end(), node.signature().key.begin() + 1, node.signature().key.end());
    key.insert(key.end(), node.place->wiring.begin(), node.place->wiring.end());
  }
  key.insert(key.end(), variant.live.begin(), variant.live.end());
  variant.offsets.appendTo(key);
  return key;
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

std::shared_ptr<Variant> ProgramCache::variantOf(const Graph& graph, const std::vector<bool>& live) {
  if (storedOperands_ > kMostStoredOperands) forgetPaths();
  std::vector<std::shared_ptr<Variant>>& variants = variants_[graph.nodes.back().place];
  auto found = std::ranges::find_if(variants, [&](const auto& variant) { return variant->live == live; });
  if (found == variants.end()) {
    if (variants.size() == kMostVariantsOfPath) variants.pop_back();
    found =
        variants.insert(variants.end(), std::make_shared<Variant>(Variant{.live = live, .offsets = Offsets(graph)}));
    for (const Graph::Node& node : graph.nodes) (*found)->path.push_back(node.place);
    storedOperands_ += graph.operands.size();
  }
  std::rotate(variants.begin(), found, found + 1);
  Variant& variant = *variants.front();
  variant.sightings = std::min(variant.sightings + 1, 1 << 30);
  if (!variant.offsets.match(graph)) {
    variant.offsets.generalize(graph);
    variant.program.reset();
    variant.hopeless |= variant.compiles >= kMostCompilesOfVariant;
  }
  return variants.front();
}

std::shared_ptr<const Program> ProgramCache::programFor(const Graph& graph, Variant& variant,
                                                        const Settings& settings) {
  if (settings.policy == Policy::Never || variant.hopeless) return nullptr;
  std::shared_ptr<const Program> program = variant.program.lock();
  if (!program && (settings.policy == Policy::Always || repaysCompiling(graph, variant))) {
    std::vector<int64_t> structure = structureOf(graph, variant);
    auto known = programs_.find(structure);
    program = known != programs_.end() ? known->second : compile(graph, variant, settings);
    if (program) programs_.try_emplace(std::move(structure), program);
    variant.program = program;
  }
  if (!program) return nullptr;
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
  JournalEvent event(EventKind::Compile, "a graph of " + std::to_string(graph.nodes.size()) + " ops");
  compiler::Trace trace = toTrace(graph, variant.live, variant.offsets, settings);
  ++variant.compiles;
  try {
    return compileGraph(graph, trace, settings);
  } catch (const std::exception& error) {
    variant.hopeless = true;
    if (!std::exchange(warned_, true)) TORCH_WARN(describeFailure(trace, error));
    return nullptr;
  }
}

void ProgramCache::forgetPaths() {
  variants_.clear();
  storedOperands_ = 0;
}

}  // namespace bide
