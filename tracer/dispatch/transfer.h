// An eager op's dealings with the host: a read waits only for its value, and an upload waits for nothing.
#pragma once

#include "tracer/record/tracer.h"

namespace bide {

class Transfer {
 public:
  /// `involvesHost` says that the op has tensors on both the host and the GPU. Only the user's own ops are shortened,
  /// since a kernel that reads a value may rely on the wait.
  Transfer(const OpInfo& op, const torch::jit::Stack& stack, bool involvesHost, bool isOutermost);

  /// Once the operands are ready.
  void prepare(Tracer& tracer) BIDE_NEEDS_LOCK;
  void run(torch::jit::Stack& stack, RunKernel kernel);
  bool needsFinish() const { return kind_ != Kind::None; }
  /// Once the operands are no longer in use.
  void finish(Tracer& tracer) BIDE_NEEDS_LOCK;

 private:
  enum class Kind : uint8_t {
    None,
    /// It copies to the host and waits.
    Read,
    /// It copies from the host and waits.
    Upload,
    /// It may leave work on the stream that uses the host's memory, or other streams.
    Async,
  };

  bool canStage() const;

  Kind kind_ = Kind::None;
  /// Bide does not know all that its kernel does.
  bool isForeign_;
  bool isOutermost_;
  bool isShortened_ = false;
  at::Tensor onGpu_;
  /// An upload's source, and then its pinned copy.
  at::Tensor onHost_;
  std::shared_ptr<c10::Event> finished_;
};

}  // namespace bide
