// Turns a program that repeats into graphs over an arena.
//
// Its first two runs allocate as they go, and show what is allocated. The next ones use the arena, and show which calls
// keep their arguments. From then on the steps between the others are launched as pieces. None of this changes a bit of
// any result, so whatever goes wrong, the steps can be launched one by one instead.
#pragma once

#include "runtime/replay/call_history.h"
#include "runtime/replay/piece.h"

namespace bide {

class Replay {
 public:
  /// Why something is launched without a graph.
  struct Obstacle {
    /// The node of a call, or else negative.
    int node;
    std::string reason;
  };

  explicit Replay(const Program& program);

  /// The program's own, for one run, which `finish` ends. Null if the run is to do without.
  static Replay* start(const Program& program, c10::Stream stream);
  void finish(const Frame& frame, bool isComplete);
  /// If the arena was in the way, the next runs do without.
  void noteOutOfMemory();
  static std::vector<Obstacle> obstaclesOf(const Program& program);

  bool isFirstRun() const { return runs_ == 0; }
  /// Whether this run wants to make graphs.
  bool captures() const { return captures_; }
  /// Says that the user's code on this thread does not go on until the run has ended.
  void allowCapture();
  /// The piece that a step is in, or null.
  const Piece* pieceOf(size_t step) const { return pieceOfStep_[step]; }

  /// The slot's address in the arena, or null if it is not there.
  void* placeOf(int slot, int64_t bytes);
  /// Returns the memory of the results that are not in the arena.
  Memories call(const Frame& frame, size_t step, const std::optional<gpu::Queue>& queue);
  /// Follows `call`, once the frame has the results' addresses.
  void observe(const Frame& frame, size_t step);
  /// Whether it is worth giving memory to the slots of the piece that begins here, for `launch`.
  bool canLaunch(size_t step);
  /// False if the piece's steps are to be taken one by one.
  bool launch(const Frame& frame, size_t step);

 private:
  struct Step {
    std::optional<CallHistory> history;
    int failedCaptures = 0;
    std::string failure;
  };

  /// For good, from the next run on.
  void giveUp(const char* reason) { refusal_ = reason; }
  bool borrowArena();
  void planMemory();
  void planPieces();
  const char* obstacleAt(size_t step) const;
  void replanSoon();
  void reset();

  const Program& program_;
  std::atomic<bool> isInUse_ = false;
  const char* refusal_ = nullptr;
  Arena* arena_ = nullptr;
  /// Counts from the start of the survey.
  int64_t runs_ = 0;
  int64_t nextPlan_ = 0;
  /// How long a memory plan is kept after sizes have changed.
  int64_t patience_;
  int64_t runsWithOtherSizes_ = 0;
  int64_t runsOnOtherStreams_ = 0;
  Survey survey_;
  std::optional<MemoryPlan> memory_;
  std::vector<Step> steps_;
  std::vector<std::unique_ptr<Piece>> pieces_;
  std::vector<Piece*> pieceOfStep_;
  std::vector<Obstacle> obstacles_;

  // Of the run that is under way.
  char* base_ = nullptr;
  bool triedArena_ = false;
  bool hasOtherSizes_ = false;
  bool captures_ = false;
  bool mayCapture_ = false;
};

}  // namespace bide
