#include "runtime/run.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "runtime/base/memory.h"
#include "runtime/base/parallel.h"
#include "runtime/base/simulated_streams.h"
#include "runtime/guarded_copy.h"
#include "runtime/replay/replay.h"
#include "runtime/streams.h"

namespace bide {

using compiler::Plan;

namespace {

// Generated code lacks the type signature that UBSan looks for before a function.
[[clang::no_sanitize("function")]] void runTasks(const compiler::Kernel& kernel, const int64_t* words, int64_t first,
                                                 int64_t end) {
  kernel.function(words, first, end);
}

}  // namespace

ErrorFlags::ErrorFlags(c10::Device device, size_t checks) {
  if (checks == 0) return;
  size_t bytes = checks + 1;
  memory_ = (device.is_cuda() ? at::getHostAllocator(c10::kCUDA) : allocatorFor(c10::kCPU))->allocate(bytes);
  std::memset(memory_.get(), 0, bytes);
}

void ErrorFlags::noteLaunched(c10::Stream stream) {
  isUnderWay_ = true;
  if (stream.device_type() != c10::kCPU) launched_.emplace(stream.device_type()).record(stream);
}

void ErrorFlags::await() {
  isUnderWay_ = false;
  if (launched_) std::exchange(launched_, std::nullopt)->synchronize();
}

Run::Run(std::shared_ptr<const Program> program)
    : program_(std::move(program)),
      frame_(*program_),
      owned_(frame_.addresses.size()),
      heldBytes_(owned_.size()),
      flags_(program_->device, program_->plan.checks.size()) {
  frame_.errorFlags = flags_.data();
}

Run::~Run() {
  // Only after a failure are there any left, and that one is reported.
  while (!started_.empty()) {
    try {
      awaitCollectives(SIZE_MAX);
    } catch (const std::exception&) {
      continue;
    }
  }
  if (replay_ != nullptr) replay_->finish(frame_, next_ == program_->plan.steps.size());
}

void Run::useReplay(c10::Stream stream) { replay_ = Replay::start(*program_, stream); }

void Run::allowCapture() {
  if (replay_ != nullptr) replay_->allowCapture();
}

std::pair<size_t, size_t> Run::rangeOf(size_t step) const {
  const Piece* piece = replay_ != nullptr && step < program_->plan.steps.size() ? replay_->pieceOf(step) : nullptr;
  return piece != nullptr ? std::pair(piece->begin(), piece->end()) : std::pair(step, step + 1);
}

bool Run::touchesGlobalState(size_t step) const {
  const auto* call = std::get_if<Plan::Call>(&program_->plan.steps[step].action);
  return call != nullptr && program_->nodes[call->node].op->touchesGlobalState();
}

size_t Run::earlyEnd() const { return replay_ != nullptr && replay_->captures() ? 0 : program_->firstInputWrite; }

void Run::provide(int slot) {
  int64_t bytes = bytesOf(slot);
  void* place = replay_ != nullptr ? replay_->placeOf(slot, bytes) : nullptr;
  own(slot, place != nullptr ? c10::DataPtr(place, program_->device) : allocate(program_->device, bytes), bytes);
}

void Run::provideNewState() {
  const Plan& plan = program_->plan;
  std::set<int> state;
  for (const Plan::Step& step : std::span(plan.steps).subspan(program_->firstInputWrite)) {
    state.insert(step.allocate.begin(), step.allocate.end());
    for (int slot : step.release) state.erase(slot);
  }
  if (state.empty()) return;
  int64_t held = 0;
  for (int slot : state) held += bytesOf(slot);
  int64_t peak = held;
  for (const Plan::Step& step : plan.steps) {
    forEachNewSlot(step, [&](int slot) { held += state.contains(slot) ? 0 : bytesOf(slot); });
    peak = std::max(peak, held);
    for (int slot : step.release) held -= bytesOf(slot);
  }
  if (!Arena::hasRoomFor(program_->device, peak)) return;
  for (int slot : state) provide(slot);
}

void Run::own(int slot, c10::DataPtr memory, int64_t bytes) {
  frame_.addresses[slot] = memory.get();
  owned_[slot] = std::move(memory);
  totalHeldBytes_ += bytes - std::exchange(heldBytes_[slot], bytes);
  if (totalHeldBytes_ > mostPlannedBytes()) mostPlannedBytes() = totalHeldBytes_;
}

void Run::release(int slot) {
  owned_[slot].clear();
  totalHeldBytes_ -= std::exchange(heldBytes_[slot], 0);
}

void Run::donate(int slot, c10::DataPtr memory) { owned_[slot] = std::move(memory); }

void Run::advance(size_t end, c10::Stream stream) {
  std::optional<gpu::Queue> queue;
  if (program_->device.is_cuda()) queue.emplace(stream);
  if (next_ == 0 && end == program_->plan.steps.size() && replay_ != nullptr && replay_->isFirstRun())
    provideNewState();
  while (next_ < end) {
    size_t first = next_;
    CheckSchedule::Step checks = program_->checks.steps[first];
    if (checks.awaits) flags_.await();
    // On the CPU every check is known at once.
    bool isKnown = checks.awaits || (checks.writesInput && !program_->target.isGpu());
    if (isKnown && heedsChecks_ && flags_.any()) throw BadIndex();
    if (program_->target.kind == compiler::Target::Kind::Simulator) simulated::beginLaunch(stream.id());
    auto [begin, stop] = rangeOf(first);
    awaitCollectives(stop);
    try {
      if (begin != first || stop == first + 1 || stop > end || !takePiece(stop)) {
        stop = first + 1;
        takeStep(queue);
      }
    } catch (const c10::OutOfMemoryError&) {
      if (replay_ != nullptr) replay_->noteOutOfMemory();
      throw;
    }
    if (stop == program_->plan.steps.size()) awaitCollectives(SIZE_MAX);
    for (size_t step = first; step < stop; ++step) {
      if (program_->checks.steps[step].isAwaited) flags_.noteLaunched(stream);
      for (int slot : program_->plan.steps[step].release) release(slot);
    }
    std::shared_ptr<c10::Event> event;
    for (size_t i = earlyResultEvents_.size();
         i < program_->earlyResults.size() && program_->earlyResults[i].first < stop; ++i) {
      if (!event) event = recordEvent(stream);
      earlyResultEvents_.push_back(event);
    }
    next_.store(stop, std::memory_order_release);
  }
}

void Run::awaitCollectives(size_t end) {
  while (!started_.empty() && started_.begin()->first < end) started_.extract(started_.begin()).mapped()->wait();
}

bool Run::takePiece(size_t end) {
  if (!replay_->canLaunch(next_)) return false;
  RECORD_FUNCTION("bide::graph", c10::ArrayRef<const c10::IValue>());
  auto steps = std::span(program_->plan.steps).first(end).subspan(next_);
  for (const Plan::Step& step : steps) forEachNewSlot(step, [&](int slot) { provide(slot); });
  if (replay_->launch(frame_, next_)) return true;
  for (const Plan::Step& step : steps) forEachNewSlot(step, [&](int slot) { release(slot); });
  return false;
}

void Run::takeStep(const std::optional<gpu::Queue>& queue) {
  const Plan::Step& step = program_->plan.steps[next_];
  for (int slot : step.allocate) {
    if (!owned_[slot]) provide(slot);
  }
  if (const auto* kernel = std::get_if<Plan::Launch>(&step.action)) {
    guarded_ ? launchGuarded(*kernel, queue) : launch(*kernel, queue);
  } else if (const auto* eager = std::get_if<Plan::Call>(&step.action)) {
    call(*eager, queue);
  } else {
    auto [from, to] = std::get<Plan::Copy>(step.action);
    copyBytes(frame_.addresses[to], frame_.addresses[from], bytesOf(to), queue);
  }
}

void Run::launch(const Plan::Launch& launch, const std::optional<gpu::Queue>& queue) {
  const compiler::Kernel& kernel = *launch.kernel;
  frame_.fill(launch, words_);
  int64_t tasks = kernel.tasks.evaluate(frame_.symbols);
  if (tasks == 0) return;
  count(Metric::KernelLaunches);
  RECORD_FUNCTION(kernel.name, c10::ArrayRef<const c10::IValue>());
  if (queue) {
    queue->launch(*program_->functions[next_], tasks, launch.count, kernel.threadsPerBlock, words_.data());
  } else if (program_->target.isGpu()) {
    compiler::simulate(kernel, words_.data(), tasks, launch.count);
  } else {
    parallelFor(tasks, kernel.grain, [&](int64_t first, int64_t end) { runTasks(kernel, words_.data(), first, end); });
  }
}

void Run::launchGuarded(const Plan::Launch& launch, const std::optional<gpu::Queue>& queue) {
  std::map<int, GuardedCopy> copies;
  auto restore = c10::make_scope_exit([&] {
    for (auto& [slot, copy] : copies) frame_.addresses[slot] = copy.original();
  });
  for (const Plan::Word& word : launch.words) {
    if (word.kind != Plan::Word::Kind::Slot) continue;
    auto copy =
        copies.try_emplace(word.index, frame_.addresses[word.index], bytesOf(word.index), program_->device).first;
    frame_.addresses[word.index] = copy->second.address();
  }
  this->launch(launch, queue);
  for (auto& [slot, copy] : copies) copy.check(launch.kernel->name);
  for (int slot : program_->plan.steps[next_].writes) {
    if (auto copy = copies.find(slot); copy != copies.end()) copy->second.copyBack();
  }
}

void Run::call(const Plan::Call& call, const std::optional<gpu::Queue>& queue) {
  if (frame_.opOf(call).isCollective) {
    const std::shared_ptr<Collective>& collective = collectives_.at(call.node);
    collective->start(frame_.operandsOf(call));
    started_.emplace(program_->dueSteps.at(next_), collective);
    return;
  }
  count(*frame_.opOf(call).counter);
  Memories results = replay_ != nullptr ? replay_->call(frame_, next_, queue) : frame_.call(call, queue);
  for (size_t i = 0; i < results.size(); ++i) {
    int slot = call.results[i].buffer;
    own(slot, std::move(results[i]), bytesOf(slot));
  }
  if (replay_ != nullptr) replay_->observe(frame_, next_);
}

c10::DataPtr Run::takeResult(int buffer) {
  int slot = program_->plan.results[buffer];
  // No step touches a result that has no elements, or whose contents are undefined.
  return owned_[slot] ? std::move(owned_[slot]) : allocate(program_->device, bytesOf(slot));
}

}  // namespace bide
