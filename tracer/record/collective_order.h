// Keeps the collectives that wait in graphs in order: with each other, with those that do not, and with streams.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <deque>
#include <functional>

namespace bide {

class CollectiveOrder {
 public:
  /// Each collective's node updates this, so that none is dropped, moved past another or launched on a guess.
  const at::Tensor& token(c10::Device device);

  /// Notes one that runs eagerly on a process group's worker.
  void noteEager(std::function<bool()> isCompleted);
  /// Its worker may need the tracer's lock, so a flush must not wait for a collective that is queued behind it.
  bool hasEagerUnderWay();

  /// While a process group gathers collectives into one, each has to reach it at the call.
  void setCoalescing(bool isCoalescing) { isCoalescing_ = isCoalescing; }
  bool isCoalescing() const { return isCoalescing_; }

  /// After a graph that has some. A wait for one of them on another stream may have gone unseen.
  void noteLaunched(c10::Stream stream);
  void holdBack(c10::Stream stream) const;

 private:
  at::Tensor token_;
  std::deque<std::function<bool()>> eager_;
  std::shared_ptr<c10::Event> launched_;
  bool isCoalescing_ = false;
};

}  // namespace bide
