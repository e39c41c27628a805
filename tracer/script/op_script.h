// The ops that one call of a module has made, as its Python made them: above autograd and autocast. Calling them again
// through the dispatcher records the same nodes and builds the same autograd graph, with no Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "tracer/script/call_modes.h"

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
  };
  struct Input {
    /// Its place among the tensors that the call could reach.
    size_t position;
    int value;
  };

  std::span<const Input> inputs() const { return inputs_; }
  size_t size() const { return steps_.size(); }
  /// Takes a tensor for each of `inputs`. The modes must be those that the call was observed in.
  std::vector<at::Tensor> replay(std::vector<at::Tensor> inputs);

 private:
  friend class OpObserver;

  std::vector<at::Tensor> dispatch(std::span<const at::Tensor> inputs) const;
  std::vector<at::Tensor> replayAsRegion(std::vector<at::Tensor> inputs);

  std::vector<Input> inputs_;
  /// Python's numbers, which PyTorch has wrapped in tensors.
  std::vector<std::pair<int, at::Tensor>> constants_;
  std::vector<Step> steps_;
  std::vector<int> outputs_;
  int values_ = 0;
  /// Set if the ops do nothing but add nodes to the graph, so that the `RegionCache` can stand in for them.
  std::optional<int64_t> region_;
  std::atomic<int> regionMisses_ = 0;
};

}  // namespace bide
