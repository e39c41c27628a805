#include "runtime/base/random.h"

namespace bide {

namespace {

/// Another generator over the same state. Setting a generator's own seed or offset would restart the dropout of cuDNN's
/// RNNs, which drawing from it does not.
at::Generator aliasOf(const at::Generator& generator) { return generator.graphsafe_get_state(); }

}  // namespace

PhiloxState reserveDraws(at::Generator generator, uint64_t increment) {
  std::scoped_lock lock(generator.mutex());
  PhiloxState state{generator.current_seed(), generator.get_offset()};
  if (increment != 0) aliasOf(generator).set_offset(state.offset + increment);
  return state;
}

PhiloxGuard::PhiloxGuard(at::Generator generator, PhiloxState state)
    : generator_(std::move(generator)), before_(exchange(state)) {}

PhiloxGuard::~PhiloxGuard() { exchange(before_); }

PhiloxState PhiloxGuard::exchange(PhiloxState state) {
  std::scoped_lock lock(generator_.mutex());
  PhiloxState before{generator_.current_seed(), generator_.get_offset()};
  at::Generator alias = aliasOf(generator_);
  alias.set_current_seed(state.seed);
  alias.set_offset(state.offset);
  return before;
}

}  // namespace bide
