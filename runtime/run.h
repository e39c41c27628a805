// One execution of a program, which can be taken forward a few steps at a time.
#pragma once

#include <c10/core/Event.h>

#include "runtime/collective.h"
#include "runtime/frame.h"
#include "runtime/steps.h"

namespace bide {

/// Host memory, which a GPU can write too, with a flag for each index check. Flag 0 says whether any has failed.
class ErrorFlags {
 public:
  ErrorFlags() = default;
  ErrorFlags(c10::Device device, size_t checks);

  uint8_t* data() const { return static_cast<uint8_t*>(memory_.get()); }
  bool any() const { return data() != nullptr && data()[0] != 0; }
  bool failed(size_t check) const { return data()[check + 1] != 0; }

  /// Notes that the checks to be awaited have been launched.
  void noteLaunched(c10::Stream stream);
  /// Whether those have yet to be awaited.
  bool isUnderWay() const { return isUnderWay_; }
  void await();

 private:
  c10::DataPtr memory_;
  std::optional<c10::Event> launched_;
  bool isUnderWay_ = false;
};

/// Stops a run before it updates an input. The run's flags say which checks have failed.
class BadIndex final : public std::exception {};

class Run final : public Steps {
 public:
  explicit Run(std::shared_ptr<const Program> program);
  ~Run() override;

  /// Lets it use the program's graphs and arena, and teach the program. Comes before the first step.
  void useReplay(c10::Stream stream);

  /// For a run that uses them, once the caller will wait for its end.
  void allowCapture();

  const Program& program() const { return *program_; }
  void bind(int slot, void* address) { frame_.addresses[slot] = address; }
  /// Hands over an input that nothing else needs, to be freed after its last use.
  void donate(int slot, c10::DataPtr memory);
  std::vector<int64_t>& scalars() { return frame_.scalars; }
  std::vector<int64_t>& symbols() { return frame_.symbols; }
  /// If there are any, they stand in for those of the program's nodes.
  std::vector<const EagerOp*>& ops() { return frame_.ops; }

  /// Needed before the first of them is reached.
  void setCollectives(Collectives collectives) { collectives_ = std::move(collectives); }

  /// From now on, throws `Overrun` if a kernel writes outside its buffers.
  void guardBuffers() { guarded_ = true; }

  /// From now on, no bad index stops it.
  void ignoreChecks() { heedsChecks_ = false; }

  void advance(size_t end, c10::Stream stream) override;
  size_t stepsTaken() const override { return next_; }
  std::pair<size_t, size_t> rangeOf(size_t step) const override;
  bool touchesGlobalState(size_t step) const override;
  /// The steps before this one can be taken while the user's code runs, and can be dropped.
  size_t earlyEnd() const;

  /// The memory of a buffer that the program made and that is live.
  c10::DataPtr takeResult(int buffer);
  /// For each of the program's early results that is finished, an event that follows it.
  std::span<const std::shared_ptr<c10::Event>> earlyResultEvents() const { return earlyResultEvents_; }
  /// Gives back a donated input, or null if it has been freed.
  c10::DataPtr reclaim(int slot) { return std::move(owned_[slot]); }
  const ErrorFlags& errorFlags() const { return flags_; }
  ErrorFlags takeErrorFlags() { return std::move(flags_); }

 private:
  int64_t bytesOf(int slot) const { return frame_.bytesOf(slot); }
  void provide(int slot);
  /// Allocates the results that come with the updates, such as an optimizer's first state, ahead of the temporaries.
  /// Cut from a temporary's block, they would keep all of it reserved once the arena has taken over.
  void provideNewState();
  void own(int slot, c10::DataPtr memory, int64_t bytes);
  void release(int slot);
  /// Waits for the collectives that are due before step `end`.
  void awaitCollectives(size_t end);
  /// False if the steps have to be taken one by one.
  bool takePiece(size_t end);
  void takeStep(const std::optional<gpu::Queue>& queue);
  void launch(const compiler::Plan::Launch& launch, const std::optional<gpu::Queue>& queue);
  void launchGuarded(const compiler::Plan::Launch& launch, const std::optional<gpu::Queue>& queue);
  void call(const compiler::Plan::Call& call, const std::optional<gpu::Queue>& queue);

  std::shared_ptr<const Program> program_;
  Frame frame_;
  Replay* replay_ = nullptr;
  std::vector<c10::DataPtr> owned_;
  /// Of the slots that this run has allocated.
  std::vector<int64_t> heldBytes_;
  int64_t totalHeldBytes_ = 0;
  std::vector<int64_t> words_;
  ErrorFlags flags_;
  std::vector<std::shared_ptr<c10::Event>> earlyResultEvents_;
  Collectives collectives_;
  /// Those that are under way, by the steps at which they are due.
  std::multimap<size_t, std::shared_ptr<Collective>> started_;
  bool guarded_ = false;
  bool heedsChecks_ = true;
  alignas(64) std::atomic<size_t> next_ = 0;
};

}  // namespace bide
