// Infers an op's OpMeta for new sizes, from one that was learned for other sizes of the same pattern.
#pragma once

#include "tracer/ops/op_meta.h"
#include "tracer/ops/shape_pattern.h"

namespace bide {

class ShapeRule {
 public:
  /// Nothing if some result's layout is not made of the operands' sizes and strides.
  static std::optional<ShapeRule> infer(const OpMeta& sample, const ShapePattern& pattern);

  /// Whether the rule gives another sample's layouts too.
  bool explains(const OpMeta& sample, const ShapePattern& pattern) const;
  /// Null if this call is better left to the eager kernel.
  std::unique_ptr<OpMeta> apply(const OpCall& call, const ShapePattern& pattern) const;

 private:
  struct Source {
    enum class Kind : uint8_t {
      Literal,
      /// The pattern's size number `value`.
      Size,
      /// The sum of the operands' sizes along this dimension.
      Sum,
      /// The stride times the size of the layout's own dimension `value`.
      Inner,
      /// The stride of operand `value` along this dimension.
      Operand,
    };
    Kind kind;
    int64_t value = 0;
  };
  struct Recipe {
    c10::SmallVector<Source, 4> sizes;
    c10::SmallVector<Source, 4> strides;
    /// The dimensions by rising stride.
    c10::SmallVector<size_t, 4> order;
  };

  static std::optional<Recipe> inferRecipe(const Layout& layout, const OpMeta& sample, const ShapePattern& pattern);
  /// Fills in the layouts that the op makes. False if one is too large to count.
  bool complete(OpMeta& meta, const ShapePattern& pattern) const;

  OpMeta sample_;
  std::vector<Recipe> recipes_;
};

}  // namespace bide
