#include "tracer/record/collective_order.h"

#include <ATen/ops/empty.h>

#include "runtime/base/thread_mode.h"
#include "runtime/streams.h"

namespace bide {

const at::Tensor& CollectiveOrder::token(c10::Device device) {
  if (token_.defined() && token_.device() == device) return token_;
  CleanDispatch clean;
  return token_ = at::empty({1}, c10::TensorOptions(device).dtype(c10::kInt));
}

void CollectiveOrder::noteEager(std::function<bool()> isCompleted) {
  hasEagerUnderWay();
  eager_.push_back(std::move(isCompleted));
}

bool CollectiveOrder::hasEagerUnderWay() {
  while (!eager_.empty() && eager_.front()()) eager_.pop_front();
  return !eager_.empty();
}

void CollectiveOrder::noteLaunched(c10::Stream stream) { launched_ = recordEvent(stream); }

void CollectiveOrder::holdBack(c10::Stream stream) const {
  if (launched_ && stream.device_type() == launched_->device_type()) launched_->block(stream);
}

}  // namespace bide
