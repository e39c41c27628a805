#include "runtime/replay/replay.h"

#include <bit>
#include <set>

namespace bide {

using compiler::Plan;

namespace {

/// Fewer steps are launched as fast one by one.
constexpr size_t kMinProgramSteps = 6;
constexpr size_t kMinPieceSteps = 3;
/// An early launch waits for a whole piece to be recorded. So the first is short, and the device soon has work.
constexpr size_t kFirstSectionSteps = 16;
constexpr size_t kMaxSectionSteps = 64;
/// What a piece frees, it frees only at its end.
constexpr int64_t kMaxDelayedBytes = int64_t{128} << 20;
/// A step of a graph takes some kilobytes of the host's memory and of the device's.
constexpr int64_t kMaxCapturedSteps = 50'000;
constexpr int64_t kSurveyRuns = 2;
/// The first shows a call's arguments, and the second that they stay.
constexpr int64_t kObservedRuns = 2;
/// A first capture can fail because a library sets itself up for the stream or the thread.
constexpr int kMaxFailedCaptures = 2;
constexpr int64_t kFirstPatience = 8;
constexpr const char* kShortOfMemory = "memory is too short to set some aside";

/// The host can wait only for a whole piece. If that took in the steps up to the wait, the device would run dry.
bool followsCheckAwaitedSoon(const Program& program, size_t step) {
  constexpr size_t kMinStepsBetween = 8;
  size_t wait = program.firstInputWrite;
  return step >= kFirstSectionSteps && program.checks.steps[step - 1].isAwaited && wait < program.plan.steps.size() &&
         step + kMinStepsBetween <= wait && wait < step + kMaxSectionSteps;
}

}  // namespace

Replay::Replay(const Program& program) : program_(program), patience_(kFirstPatience) { reset(); }

void Replay::reset() {
  const Plan& plan = program_.plan;
  runs_ = runsWithOtherSizes_ = runsOnOtherStreams_ = 0;
  nextPlan_ = kSurveyRuns + kObservedRuns;
  survey_ = {.allocations = std::vector<std::vector<CallAllocation>>(plan.steps.size())};
  memory_.reset();
  pieces_.clear();
  pieceOfStep_.assign(plan.steps.size(), nullptr);
  obstacles_.clear();
  steps_.assign(plan.steps.size(), {});
  for (size_t step = 0; step < steps_.size(); ++step) {
    if (const auto* call = std::get_if<Plan::Call>(&plan.steps[step].action))
      steps_[step].history.emplace(program_, *call);
  }
}

Replay* Replay::start(const Program& program, c10::Stream stream) {
  if (!program.target.isGpu() || program.plan.steps.size() < kMinProgramSteps) return nullptr;
  if (!program.replay) program.replay = std::make_shared<Replay>(program);
  Replay& self = *program.replay;
  if (self.isInUse_) return nullptr;
  if (self.runs_ == 0 && !Arena::isAvailable(program.device)) self.giveUp("PyTorch's own allocator is not in use");
  if (self.arena_ != nullptr && self.arena_->stream() != stream) {
    if (++self.runsOnOtherStreams_ < self.patience_) return nullptr;
    self.arena_ = nullptr;
    self.runsWithOtherSizes_ = self.patience_;
  }
  self.runsOnOtherStreams_ = 0;
  if (self.runsWithOtherSizes_ >= self.patience_) {
    self.patience_ *= 4;
    self.reset();
  }
  if (self.refusal_ == nullptr && !self.memory_ && self.runs_ == kSurveyRuns) {
    self.arena_ = &Arena::of(stream);
    self.planMemory();
  }
  if (self.refusal_ != nullptr) {
    self.pieces_.clear();
    return nullptr;
  }
  self.captures_ = false;
  if (self.runs_ >= self.nextPlan_) self.planPieces();
  self.isInUse_ = true;
  self.triedArena_ = self.hasOtherSizes_ = self.mayCapture_ = false;
  return &self;
}

void Replay::finish(const Frame& frame, bool isComplete) {
  if (std::exchange(base_, nullptr) != nullptr) arena_->giveBack();
  isInUse_ = false;
  if (!isComplete) {
    if (captures_) nextPlan_ = runs_;
    return;
  }
  if (!memory_) {
    survey_.slotBytes.resize(frame.addresses.size());
    for (int slot = 0; slot < std::ssize(survey_.slotBytes); ++slot) {
      int64_t bytes = frame.bytesOf(slot);
      survey_.slotBytes[slot] = runs_ == 0 || survey_.slotBytes[slot] == bytes ? bytes : Survey::kVaries;
    }
  }
  runsWithOtherSizes_ = hasOtherSizes_ ? runsWithOtherSizes_ + 1 : 0;
  ++runs_;
}

void Replay::noteOutOfMemory() {
  if (base_ != nullptr) giveUp(kShortOfMemory);
}

std::vector<Replay::Obstacle> Replay::obstaclesOf(const Program& program) {
  if (!program.replay) return {};
  if (program.replay->refusal_ != nullptr) return {{-1, program.replay->refusal_}};
  return program.replay->obstacles_;
}

void Replay::planMemory() {
  memory_.emplace(program_.plan, std::move(survey_));
  // Temporaries can no longer lie where inputs were, or where results will be.
  int64_t apart = 0;
  auto add = [&](int slot) { apart += memory_->holds(slot) ? 0 : std::max<int64_t>(memory_->surveyedBytes[slot], 0); };
  for (const Plan::Step& step : program_.plan.steps) {
    forEachNewSlot(step, add);
    std::ranges::for_each(step.release, add);
  }
  if (!Arena::hasRoomFor(program_.device, std::min(memory_->bytes, apart) + (memory_->bytes / 8)))
    return giveUp(kShortOfMemory);
  arena_->prepare(memory_->bytes);
}

const char* Replay::obstacleAt(size_t step) const {
  if (steps_[step].failedCaptures >= kMaxFailedCaptures) return steps_[step].failure.c_str();
  return steps_[step].history ? steps_[step].history->obstacle() : nullptr;
}

void Replay::planPieces() {
  const Plan& plan = program_.plan;
  nextPlan_ = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(runs_ + 1)));
  std::vector<std::unique_ptr<Piece>> old = std::exchange(pieces_, {});
  auto nextOld = old.begin();
  obstacles_.clear();
  size_t begin = 0;
  auto cut = [&](size_t end, size_t nextBegin) {
    while (nextOld != old.end() && (!*nextOld || (*nextOld)->begin() < begin)) ++nextOld;
    bool isKept = nextOld != old.end() && (*nextOld)->begin() == begin && (*nextOld)->end() == end;
    if (end >= begin + kMinPieceSteps)
      pieces_.push_back(isKept ? std::move(*nextOld) : std::make_unique<Piece>(begin, end));
    begin = nextBegin;
  };
  // Sections do not depend on the calls' histories, so a call that changes disturbs only its own.
  size_t sectionBegin = 0;
  int64_t delayedBytes = 0;
  std::set<std::pair<std::string, std::string>> listed;
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    if (step - sectionBegin >= std::clamp(sectionBegin, kFirstSectionSteps, kMaxSectionSteps) ||
        delayedBytes > kMaxDelayedBytes || followsCheckAwaitedSoon(program_, step) ||
        program_.checks.steps[step].awaits || step == program_.firstInputWrite) {
      cut(step, step);
      sectionBegin = step;
      delayedBytes = 0;
    }
    for (int slot : plan.steps[step].release) delayedBytes += memory_->holds(slot) ? 0 : memory_->surveyedBytes[slot];
    const char* obstacle = obstacleAt(step);
    if (obstacle == nullptr) continue;
    cut(step, step + 1);
    const auto* call = std::get_if<Plan::Call>(&plan.steps[step].action);
    std::string op = call != nullptr ? program_.nodes[call->node].op->handle.operator_name().name : "a kernel";
    if (!program_.dueSteps.contains(step) && listed.emplace(op, obstacle).second)
      obstacles_.push_back({call != nullptr ? call->node : -1, op + " " + obstacle});
  }
  cut(plan.steps.size(), plan.steps.size());
  old.clear();
  int64_t total = Piece::stepsCaptured();
  auto isTooMany = [&](const std::unique_ptr<Piece>& piece) {
    return !piece->isCaptured() && (total += static_cast<int64_t>(piece->end() - piece->begin())) > kMaxCapturedSteps;
  };
  if (std::erase_if(pieces_, isTooMany) != 0) obstacles_.push_back({-1, "the graphs hold as many steps as they may"});
  std::ranges::fill(pieceOfStep_, nullptr);
  for (const std::unique_ptr<Piece>& piece : pieces_) {
    std::ranges::fill(std::span(pieceOfStep_).subspan(piece->begin(), piece->end() - piece->begin()), piece.get());
    captures_ |= !piece->isCaptured();
  }
}

void Replay::replanSoon() { nextPlan_ = std::min(nextPlan_, runs_ + 1 + kObservedRuns); }

bool Replay::borrowArena() {
  if (memory_ && !std::exchange(triedArena_, true)) base_ = static_cast<char*>(arena_->borrow(memory_->bytes));
  return base_ != nullptr;
}

void* Replay::placeOf(int slot, int64_t bytes) {
  if (!memory_ || !memory_->holds(slot)) return nullptr;
  if (memory_->slots[slot].bytes == bytes) return borrowArena() ? base_ + memory_->slots[slot].offset : nullptr;
  hasOtherSizes_ = true;
  return nullptr;
}

Memories Replay::call(const Frame& frame, size_t step, const std::optional<gpu::Queue>& queue) {
  const auto& call = std::get<Plan::Call>(program_.plan.steps[step].action);
  if (!memory_) return runs_ == 0 ? frame.call(call, queue) : surveyCall(frame, call, queue, survey_.allocations[step]);
  c10::SmallVector<void*, 4> targets;
  for (const compiler::View& view : call.results) targets.push_back(placeOf(view.buffer, frame.bytesOf(view.buffer)));
  char* workspace = borrowArena() ? base_ + memory_->workspaces[step] : nullptr;
  Memories results = PlacedCall(memory_->allocations[step], targets, workspace).run(frame, call, queue);
  for (size_t i = 0; i < results.size(); ++i) {
    if (targets[i] != nullptr) results[i] = {targets[i], program_.device};
  }
  return results;
}

void Replay::observe(const Frame& frame, size_t step) {
  std::optional<CallHistory>& history = steps_[step].history;
  if (!memory_ || !history) return;
  bool wasObstacle = history->obstacle() != nullptr;
  bool isSame = history->observe(frame, *memory_, base_);
  Piece* piece = pieceOfStep_[step];
  if (!isSame && piece != nullptr && piece->isCaptured()) {
    piece->discard();
    replanSoon();
  } else if (wasObstacle && history->obstacle() == nullptr) {
    replanSoon();
  }
}

bool Replay::canLaunch(size_t step) { return (mayCapture_ || pieceOfStep_[step]->isCaptured()) && borrowArena(); }

void Replay::allowCapture() {
  // That thread may be about to wait for the whole device, which fails during a capture.
  mayCapture_ = captures_ && !EagerBlock::isOpenOnAnotherThread();
  if (captures_ && !mayCapture_) replanSoon();
}

bool Replay::launch(const Frame& frame, size_t step) {
  Piece& piece = *pieceOfStep_[step];
  bool isStale = false;
  for (size_t each = piece.begin(); each < piece.end(); ++each) {
    std::optional<CallHistory>& history = steps_[each].history;
    if (!history || history->observe(frame, *memory_, base_) || !piece.isCaptured()) continue;
    history->noteGraphLost();
    isStale = true;
  }
  try {
    if (isStale) {
      piece.discard();
    } else if (piece.isCaptured()) {
      piece.update(frame);
    } else {
      piece.capture(frame, *memory_, *arena_, base_);
    }
  } catch (const CaptureFailure& failure) {
    ++steps_[failure.step].failedCaptures;
    steps_[failure.step].failure = std::string("could not be captured: ") + failure.what();
  }
  if (!piece.isCaptured()) {
    replanSoon();
    return false;
  }
  piece.launch(arena_->stream());
  return true;
}

}  // namespace bide
