// Stands in for the waits that eager makes for a whole stream, at a read or an upload, where Bide makes shorter ones.
//
// Programs rely on such a wait for more than its value: it also ends their own asynchronous copies, and lets other
// streams use what came before it. So the first are still waited for, and the rest is owed until it could matter.
#pragma once

#include <c10/core/Event.h>

#include <memory>

namespace bide {

class HostWaits {
 public:
  /// False if the stream may have work that Bide did not see, so that only a whole wait is safe.
  bool maySkip() const { return !hasUnseenWork_; }
  /// Whether pinned memory can be spared for one more upload.
  bool mayStage(int64_t bytes) const;
  /// In place of a wait, which would have covered the pending ops too.
  void skip(c10::Stream stream, bool hasPendingOps, int64_t stagedBytes = 0);
  /// The wait that was skipped last would have covered what the stream has been given since.
  void extendSkip(c10::Stream stream);
  /// Waits for the work that `noteAsyncWork` was told of.
  void awaitAsyncWork();

  void noteWholeWait();
  /// The stream has been given work whose effects the host can see, such as a copy to pinned memory.
  void noteAsyncWork(c10::Stream stream);
  /// From now on it may be given any work unseen.
  void noteUnseenWork() { hasUnseenWork_ = true; }
  void noteFlush(c10::Stream stream);

  /// Whether the pending ops have to be flushed before `payBack`.
  bool owesPendingOps() const { return owesPendingOps_; }
  /// Makes the waits that were skipped.
  void payBack();

 private:
  using Event = std::shared_ptr<c10::Event>;

  Event asyncWork_;
  Event owed_;
  /// What was owed a flush ago. Waiting for it keeps the host at most one step ahead.
  Event pace_;
  int64_t stagedBytes_ = 0;
  bool hasUnseenWork_ = true;
  bool owesPendingOps_ = false;
  bool hasFlushed_ = false;
};

}  // namespace bide
