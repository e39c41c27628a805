// A call with its sizes taken out, which tells what calls of other sizes it is like.
#pragma once

#include "runtime/base/memory.h"
#include "tracer/ops/op_call.h"

namespace bide {

struct ShapePattern {
  explicit ShapePattern(const OpCall& call);

  /// Equal for calls that one program can serve: all but the sizes above 1 and the strides, of which the order stays.
  ShapeClass layoutKey;
  /// That, and how all sizes and strides compare with each other.
  ShapeClass orderKey;
  /// The distinct sizes above 1, rising.
  std::vector<int64_t> sizes;
};

/// Appends what a layout keeps when only its sizes change.
void appendLayoutKey(const Layout& layout, std::vector<int64_t>& words);
/// The dimension whose stride times size is the stride of `dim`, if there is one.
std::optional<size_t> innerDimension(const Layout& layout, size_t dim);

}  // namespace bide
