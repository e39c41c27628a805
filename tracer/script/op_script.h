// The ops that one call of a module has made, as its Python made them: above autograd and autocast. Calling them again
// through the dispatcher records the same nodes and builds the same autograd graph, with no Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "tracer/script/call_modes.h"
#include "tracer/script/node_pool.h"

namespace bide {

class OpScript {
 public:
  /// The tensors are numbered as they first appear. This stands for an undefined one.
  static constexpr int kNone = -1;

  struct Argument {
    enum class Kind : uint8_t { Constant, Tensor, List, OptionalList };

    Kind kind;
    c10::IValue constant;
    c10::SmallVector<int, 2> values;
  };
  struct Result {
    int value;
    int64_t elements;
  };
  struct Step {
    /// Nothing for the emptying of autocast's cache.
    std::optional<c10::OperatorHandle> op;
    DispatchMode mode;
    /// The tensors that had died since the step before. Which are alive decides what a flush stores.
    std::vector<int> releases;
    std::vector<Argument> arguments;
    std::vector<Result> results;
    /// For an op that tells Python whether something is true, such as a check on a mask: what it said.
    std::optional<bool> answer;
  };
  struct Input {
    /// Its place among the tensors that the call could reach.
    size_t position;
    int value;
  };

  /// A checkpoint's second pass. Its hook ends it by an exception, and nothing is used but the tensors that it has
  /// saved.
  struct Recomputation {
    int64_t remaining;
    /// What the hook has been given since the replay began.
    c10::function_ref<std::vector<at::Tensor>()> saved;
    /// Or else all that it would have been given. There are then no outputs, and the caller ends the pass.
    std::vector<at::Tensor> replayed;
  };

  /// A checkpoint's first pass, whose hook calls no op.
  struct Packing {
    /// From now on, the hook keeps what it is given.
    c10::function_ref<void()> watch;
    c10::function_ref<std::vector<AutogradNodes::Packed>()> watched;
  };

  std::span<const Input> inputs() const { return inputs_; }
  size_t size() const { return steps_.size(); }
  /// Takes a tensor for each of `inputs`. The modes must be those that the call was observed in. Nothing if an op
  /// has given another answer, in which case nothing has been changed.
  std::optional<std::vector<at::Tensor>> replay(std::vector<at::Tensor> inputs, Recomputation* recomputation,
                                                const Packing* packing);

 private:
  friend class OpObserver;

  /// Lets the `RegionCache` stand in for the tail.
  struct Region {
    bool isWorthLookingUp();

    std::optional<int64_t> number;
    std::atomic<uint32_t> misses = 0;
  };
  class RegionCall;

  /// False at an answer that differs.
  static bool dispatch(std::span<const Step> steps, std::span<at::Tensor> values);
  /// False if that is so before the tail, or if their draws could not then be taken back.
  bool dispatchUpToTail(std::span<at::Tensor> values) const;
  std::vector<at::Tensor> dispatchFrom(size_t step, std::span<at::Tensor> values) const;
  std::vector<at::Tensor> replayTail(std::span<at::Tensor> values);
  std::vector<at::Tensor> recomputeTail(std::span<at::Tensor> values, Recomputation& recomputation);
  std::vector<at::Tensor> replayWithHistory(std::span<at::Tensor> values, const Packing* packing);
  /// The values that the steps from this one on take from before.
  std::vector<int> inputsFrom(size_t first) const;

  std::vector<Input> inputs_;
  /// Python's numbers, which PyTorch has wrapped in tensors.
  std::vector<std::pair<int, at::Tensor>> constants_;
  std::vector<Step> steps_;
  std::vector<int> outputs_;
  int values_ = 0;
  /// The first of the steps after the last answer, and the values that they take from before.
  size_t tail_ = 0;
  std::vector<int> tailInputs_;
  std::optional<c10::Device> drawsBeforeTailOn_;
  /// For ops that do nothing but add nodes to the graph.
  Region plain_;
  /// For ops that also build an autograd graph, of which a recomputation needs only the saved tensors.
  Region recomputed_;
  /// For ops that build an autograd graph. They follow the first that does, before which a training step may end.
  std::shared_ptr<NodePool> nodePool_;
  size_t pooledTail_ = 0;
  std::vector<int> pooledInputs_;
};

}  // namespace bide
