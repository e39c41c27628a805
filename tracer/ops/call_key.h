// What identifies a call of an op. Calls with equal keys raise the same errors and return the same layouts.
#pragma once

#include <ATen/core/Tensor.h>
#include <absl/hash/hash.h>
#include <absl/types/span.h>

#include "runtime/base/eager_op.h"
#include "tracer/ops/op_info.h"

namespace bide {

/// What a kernel's argument checks can tell about a run-time number, or about any item of a list of them.
struct NumberRange {
  /// `narrowest` is the smallest dtype that the number may be converted to.
  static NumberRange of(double value, c10::ScalarType narrowest);
  /// Of two dtypes, the one that more numbers overflow.
  static c10::ScalarType narrower(c10::ScalarType a, c10::ScalarType b);

  void merge(const NumberRange& other);
  bool operator==(const NumberRange&) const = default;

  /// How many dtypes' limits its magnitude exceeds.
  uint8_t limitsExceeded = 0;
  bool isInfinite = false;
  bool isNan = false;
  // These are set only where they decide an error.
  bool isNegative = false;
  bool isZeroDivisor = false;
};

class CallKey {
 public:
  CallKey() = default;
  CallKey(const OpInfo& op, const GlobalOpState& globalState);

  // One of these for each argument, and for each item of a list.
  void addNone();
  void addText(std::string_view text);
  void addList(size_t length);
  void addConstant(const c10::Scalar& number);
  void addWrappedConstant(const c10::Scalar& number);
  /// A number that decides a result's size.
  void addSize(int64_t size);
  /// A number that each run supplies.
  void addRunTimeNumber(const Placeholder& placeholder);
  /// `misalignment` is in bytes, and zero unless it changes what the op does.
  void addOperand(const c10::TensorImpl& tensor, int misalignment);

  /// `bumpsVersions` says whether nested ops reach the ADInplaceOrView key.
  void addDevice(c10::DeviceIndex index, bool bumpsVersions);
  /// Call it in the order of the arguments.
  void addNumberRange(int argument, const NumberRange& range);

  /// The op, the global state, dtypes, ranks and constants.
  absl::Span<const int64_t> structure() const { return structure_; }
  /// Each operand's sizes and strides.
  absl::Span<const int64_t> extents() const { return extents_; }
  absl::Span<const int64_t> sizeArguments() const { return sizeArguments_; }
  /// For each argument up to the last that has a run-time number.
  absl::Span<const NumberRange> numberRanges() const { return numberRanges_; }
  size_t words() const { return structure_.size() + extents_.size() + sizeArguments_.size(); }

  bool operator==(const CallKey& other) const {
    return structure_ == other.structure_ && extents_ == other.extents_ && sizeArguments_ == other.sizeArguments_ &&
           numberRanges_ == other.numberRanges_;
  }

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const CallKey& key) {  // NOLINT(readability-identifier-naming)
    return Hash::combine(std::move(hash), key.structure(), key.extents(), key.sizeArguments(), key.numberRanges());
  }

 private:
  struct Token;
  void add(const Token& token);

  c10::SmallVector<int64_t, 12> structure_;
  c10::SmallVector<int64_t, 16> extents_;
  c10::SmallVector<int64_t, 2> sizeArguments_;
  c10::SmallVector<NumberRange, 4> numberRanges_;
};

template <typename Hash>
Hash AbslHashValue(Hash hash, const NumberRange& range) {  // NOLINT(readability-identifier-naming)
  return Hash::combine(std::move(hash), std::bit_cast<std::array<uint8_t, sizeof(range)>>(range));
}

/// A call's key with less detail about its sizes, which calls of several shapes share.
struct ShapeClass {
  bool operator==(const ShapeClass&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const ShapeClass& key) {  // NOLINT(readability-identifier-naming)
    return Hash::combine(std::move(hash), key.words, key.numberRanges);
  }

  std::vector<int64_t> words;
  /// Apart from the rest, since they decide errors and make no difference to a compiled program.
  std::vector<NumberRange> numberRanges;
};

}  // namespace bide
