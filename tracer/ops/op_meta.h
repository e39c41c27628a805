// The metadata of a call: what it returns and writes. It is learned from a run of the eager kernel, so that layouts and
// errors are eager's.
#pragma once

#include "runtime/base/memory.h"
#include "runtime/base/random.h"
#include "tracer/ops/op_call.h"

namespace bide {

struct OpMeta {
  struct Operand {
    Layout layout;
    int64_t span;
    /// Its place in a list argument.
    int item;
    bool written;
    /// What the kernel itself adds to the version counter.
    uint32_t versionBumps = 0;
    /// What the kernel resizes an empty `out=` to.
    std::optional<Layout> resized;
  };
  struct Result {
    bool operator==(const Result&) const = default;

    Layout layout;
    int64_t offset;
    int64_t bytes;
  };
  /// A value that the op returns.
  struct Returned {
    enum class Kind : uint8_t { Value, Argument, Result, PartOfResult, Seed, Offset, List };
    Kind kind;
    int index = 0;
    c10::IValue value;
    std::vector<Returned> items;
    /// Where a part lies.
    Layout layout{};
    int64_t offset = 0;
  };

  using Values = c10::SmallVector<c10::IValue, 4>;

  /// What the op returns, moved out of its arguments and the tensors that were made for its results.
  Values buildReturns(std::span<c10::IValue> arguments, std::span<at::Tensor> made, PhiloxState draws) const;

  /// Becomes the OpMeta of a call that differs only in sizes, as far as the operands go.
  void takeOperands(const OpCall& call);
  /// Works out what follows from the layouts.
  void finishLayouts(c10::Device device);

  const OpInfo* op = nullptr;
  CallKey key;
  /// Shared by the OpMetas that differ from this one only in sizes.
  const ShapeClass* shapeClass = nullptr;
  bool deferrable = false;
  bool resizes = false;
  std::vector<Operand> operands;
  std::vector<Result> results;
  std::vector<Returned> returns;
  std::shared_ptr<const EagerOp> eager;
  uint64_t philoxIncrement = 0;
  int64_t bytesMoved = 0;
};

/// With lists of their own, so that `setArgument` leaves the call's alone.
torch::jit::Stack copyArguments(const OpCall& call);
void setArgument(torch::jit::Stack& arguments, const Placeholder& placeholder, c10::IValue value);

/// Learns from the real call, whose arguments on `stack` become its results.
std::unique_ptr<OpMeta> learnByRunning(const OpCall& call, torch::jit::Stack& stack, RunKernel run);
/// Learns from a run on zeros, which leaves no trace. Null if that run fails.
std::unique_ptr<OpMeta> learnByProbing(const OpCall& call, RunKernel run);

}  // namespace bide
