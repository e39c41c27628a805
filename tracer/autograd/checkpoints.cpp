#include "tracer/autograd/checkpoints.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "tracer/support/frontend.h"

namespace bide {
namespace {

using torch::autograd::SavedVariable;

struct Packed {
  SavedVariable* variable;
  const BackwardGraph::NodePointer* node;
};

size_t findPacked(std::span<const BackwardGraph::Task> tasks, std::vector<Packed>& packed) {
  using namespace torch::dynamo::autograd;
  AutogradCompilerCall saved(SizeInput::STATIC);
  NodeCall current(0, {});
  CompiledNodeArgs arguments(saved, current);
  const void* checkpoint = nullptr;
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (tasks[i].isLeaf) continue;
    current.node = *tasks[i].pointer;
    saved.sv_to_hooks.clear();
    saved.hooks.clear();
    try {
      current.node->compiled_args(arguments);
    } catch (const std::exception&) {
      return i;
    }
    for (const c10::SafePyObject& hook : saved.hooks) {
      PyObject* function = hook.ptr(&hook.pyinterpreter());
      if (i == 0 && checkpoint == nullptr && frontend().isCheckpointHook(function)) checkpoint = function;
      if (function != checkpoint) return i;
    }
    for (const auto& entry : saved.sv_to_hooks)
      packed.push_back({const_cast<SavedVariable*>(entry.first), tasks[i].pointer});
  }
  return tasks.size();
}

}  // namespace

size_t unpackFirstCheckpoint(std::span<const BackwardGraph::Task> tasks) {
  std::vector<Packed> packed;
  size_t count = 0;
  frontend().exclusively([&] { count = findPacked(tasks, packed); });
  for (auto [variable, node] : packed) {
    at::Tensor unpacked = variable->unpack(*node);
    // Its history would refer to the node that holds it.
    at::Tensor data = unpacked.variable_data().set_requires_grad(unpacked.requires_grad());
    // No hook is to pack it again.
    auto restore = c10::make_scope_exit([before = at::SavedTensorDefaultHooks::set_tracing(true)] {
      at::SavedTensorDefaultHooks::set_tracing(before);
    });
    *variable = SavedVariable(data, /*is_output=*/false);
  }
  return count;
}

}  // namespace bide
