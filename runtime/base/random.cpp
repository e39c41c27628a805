#include "runtime/base/random.h"

#include <ATen/Context.h>

namespace bide {

namespace {

/// Another generator over the same state. Setting a generator's own seed or offset would restart the dropout of cuDNN's
/// RNNs, which drawing from it does not.
at::Generator aliasOf(const at::Generator& generator) { return generator.graphsafe_get_state(); }

PhiloxState exchange(at::Generator& generator, PhiloxState state) {
  std::scoped_lock lock(generator.mutex());
  PhiloxState before{generator.current_seed(), generator.get_offset()};
  at::Generator alias = aliasOf(generator);
  alias.set_current_seed(state.seed);
  alias.set_offset(state.offset);
  return before;
}

}  // namespace

PhiloxState reserveDraws(at::Generator generator, uint64_t increment) {
  std::scoped_lock lock(generator.mutex());
  PhiloxState state{generator.current_seed(), generator.get_offset()};
  if (increment != 0) aliasOf(generator).set_offset(state.offset + increment);
  return state;
}

PhiloxGuard::PhiloxGuard(at::Generator generator, PhiloxState state)
    : generator_(std::move(generator)), before_(exchange(generator_, state)) {}

PhiloxGuard::~PhiloxGuard() { exchange(generator_, before_); }

GeneratorPlace::GeneratorPlace(c10::Device device) : generator_(at::globalContext().defaultGenerator(device)) {
  if (device.is_cuda()) {
    onGpu_ = reserveDraws(generator_, 0);
    return;
  }
  std::scoped_lock lock(generator_.mutex());
  onCpu_ = generator_.get_state();
}

void GeneratorPlace::restore() {
  if (!onCpu_.defined()) return static_cast<void>(exchange(generator_, onGpu_));
  std::scoped_lock lock(generator_.mutex());
  generator_.set_state(onCpu_);
}

}  // namespace bide
