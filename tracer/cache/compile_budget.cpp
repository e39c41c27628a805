#include "tracer/cache/compile_budget.h"

#include <absl/container/flat_hash_set.h>

#include "tracer/cache/compile_policy.h"

namespace bide {
namespace {

/// A job that ends just after a compile has then lost at most this share of its time.
constexpr double kShareOfWork = 0.3;
/// A graph that repeats only after more work than this many of its own runs may have done so by chance.
constexpr double kRunsOfYoungLoop = 6;
/// A rare graph that is cheaper to compile must not spend what a common one has earned.
constexpr double kShareOfBusiest = 0.5;

// What eager takes: Python, dispatch and a GPU's launch, and then memory.
constexpr double kSecondsPerOpOnCpu = 8e-6;
constexpr double kSecondsPerOpOnGpu = 24e-6;
constexpr double kBytesPerSecondOnCpu = 1e10;
constexpr double kBytesPerSecondOnGpu = 2e12;

// What a compile takes: the passes, and then about a kernel for each distinct call.
constexpr double kSecondsPerCompile = 0.01;
constexpr double kSecondsPerOperand = 30e-6;
constexpr double kSecondsPerDistinctCall = 0.012;

double secondsToRun(const Graph& graph) {
  int64_t bytes = 0;
  for (const Graph::Node& node : graph.nodes) bytes += node.meta().bytesMoved;
  bool isCpu = graph.stream.device_type() == c10::kCPU;
  double perOp = isCpu ? kSecondsPerOpOnCpu : kSecondsPerOpOnGpu;
  double bandwidth = isCpu ? kBytesPerSecondOnCpu : kBytesPerSecondOnGpu;
  return (perOp * static_cast<double>(graph.nodes.size())) + (static_cast<double>(bytes) / bandwidth);
}

double secondsToCompile(const Graph& graph) {
  absl::flat_hash_set<const OpMeta*> distinct;
  for (const Graph::Node& node : graph.nodes) {
    if (!node.meta().op->library && !node.meta().op->alwaysFallsBack) distinct.insert(&node.meta());
  }
  return kSecondsPerCompile + (kSecondsPerOperand * static_cast<double>(graph.operands.size())) +
         (kSecondsPerDistinctCall * static_cast<double>(distinct.size()));
}

/// A loop that keeps its shapes and its rhythm is taken to go on for long. So is a graph that has often run op by op.
bool isSteady(const Specialization& specialization) {
  double hits = static_cast<double>(specialization.hitCount) * (1 - specialization.shareInBodies);
  return !specialization.sizes.isSymbolic() && (specialization.isPeriodic || hits >= compile_policy::kSteadyHits);
}

}  // namespace

void CompileBudget::earn(const Graph& graph, Specialization& specialization) {
  if (specialization.secondsToRun == 0 || specialization.sizes.isSymbolic())
    specialization.secondsToRun = secondsToRun(graph);
  double work = specialization.secondsToRun * (1 - specialization.shareInBodies);
  specialization.secondsRun += work;
  secondsWorked_ += specialization.secondsToRun;
  if (specialization.sizes.isSymbolic()) lastSymbolic_ = specialization.lastSeen;
  seconds_ += kShareOfWork * work;
  unsteadySeconds_ = isSteady(specialization) ? 0 : unsteadySeconds_ + specialization.secondsToRun;
  if (isSteady(specialization)) seconds_ += std::exchange(specialization.secondsCharged, 0);
}

bool CompileBudget::affords(const Graph& graph, const Specialization& specialization) {
  if (isSteady(specialization)) return true;
  if (!specialization.sizes.isSymbolic()) {
    // One graph may borrow, so that a plain loop need not wait until it has shown its rhythm.
    return seconds_ >= (isInYoungLoop(specialization) ? 0 : secondsToCompile(graph));
  }
  if (seconds_ >= secondsToCompile(graph)) return specialization.secondsRun >= kShareOfBusiest * busiestWaiting_;
  busiestWaiting_ = std::max(busiestWaiting_, specialization.secondsRun);
  return false;
}

void CompileBudget::spend(const Graph& graph, Specialization& specialization) {
  if (isSteady(specialization)) return;
  specialization.secondsCharged = secondsToCompile(graph);
  seconds_ -= specialization.secondsCharged;
  secondsSpent_ += specialization.secondsCharged;
  busiestWaiting_ = 0;
}

bool CompileBudget::isInYoungLoop(const Specialization& specialization) const {
  return unsteadySeconds_ <= kRunsOfYoungLoop * specialization.secondsToRun;
}

bool CompileBudget::isInPlainLoop(const Specialization& specialization) const {
  if (lastSymbolic_ > specialization.seenBefore) return false;
  return specialization.isPeriodic || (!isSteady(specialization) && isInYoungLoop(specialization));
}

bool CompileBudget::goesUnnoticed(const Graph& graph) const {
  return secondsSpent_ < kFirstSeconds && secondsToCompile(graph) < kFirstSeconds;
}

double CompileBudget::bookBackground(const Graph& graph) {
  return backgroundFreeAt_ = std::max(backgroundFreeAt_, secondsWorked_) + secondsToCompile(graph);
}

}  // namespace bide
