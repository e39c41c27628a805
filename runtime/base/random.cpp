#include "runtime/base/random.h"

namespace bide {

PhiloxState reserveDraws(at::Generator generator, uint64_t increment) {
  std::scoped_lock lock(generator.mutex());
  PhiloxState state{generator.current_seed(), generator.get_offset()};
  if (increment != 0) generator.set_offset(state.offset + increment);
  return state;
}

PhiloxGuard::PhiloxGuard(at::Generator generator, PhiloxState state)
    : generator_(std::move(generator)), before_(exchange(state)) {}

PhiloxGuard::~PhiloxGuard() { exchange(before_); }

PhiloxState PhiloxGuard::exchange(PhiloxState state) {
  std::scoped_lock lock(generator_.mutex());
  PhiloxState before{generator_.current_seed(), generator_.get_offset()};
  // Seeding also restarts the dropout of cuDNN's RNNs, so it is not done without need.
  if (state.seed != before.seed) generator_.set_current_seed(state.seed);
  generator_.set_offset(state.offset);
  return before;
}

}  // namespace bide
