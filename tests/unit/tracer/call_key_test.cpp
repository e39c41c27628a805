// Which calls share a key, and which a shape class.
#include "tests/unit/tracer/recording.h"

namespace bide {
namespace {

CallKey keyOf(const OpInfo& op, const Arguments& arguments) { return OpCall(op, arguments, c10::kCPU).key(); }
CallKey fill(c10::ScalarType dtype, const c10::Scalar& value) {
  return keyOf(opNamed("fill_", "Scalar"), {at::ones({3}, dtype), value});
}
CallKey negation(const at::Tensor& x) { return keyOf(opNamed("neg"), {x}); }

TEST(CallKey, IgnoresValuesAndOffsets) {
  CallKey key = negation(at::ones({3}));
  CallKey shifted = negation(at::ones({9}).slice(0, 4, 7));
  EXPECT_EQ(key, shifted);
  EXPECT_EQ(absl::Hash<CallKey>()(key), absl::Hash<CallKey>()(shifted));
}

TEST(CallKey, TellsLayoutsApart) {
  CallKey key = negation(at::ones({3, 3}));
  for (const at::Tensor& other :
       {at::ones({3, 4}), at::ones({9}), at::ones({3, 3}).t(), at::ones({3, 3}, c10::kDouble)})
    EXPECT_NE(key, negation(other));
}

TEST(CallKey, TellsConstantsAndGlobalStateApart) {
  at::Tensor x = at::ones({3});
  EXPECT_NE(keyOf(opNamed("gelu"), {x, "none"}), keyOf(opNamed("gelu"), {x, "tanh"}));
  EXPECT_NE(keyOf(opNamed("pow", "Tensor_Scalar"), {x, 2}), keyOf(opNamed("pow", "Tensor_Scalar"), {x, 2.0}));
  CallKey withGradMode = negation(x);
  c10::NoGradGuard noGradients;
  EXPECT_NE(withGradMode, negation(x));
}

TEST(CallKey, KnowsOfARunTimeNumberOnlyWhetherItFits) {
  EXPECT_EQ(fill(c10::kFloat, 0.5), fill(c10::kFloat, -1e30));
  EXPECT_NE(fill(c10::kFloat, 0.5), fill(c10::kFloat, 1e39));
  EXPECT_NE(fill(c10::kFloat, 1e39), fill(c10::kFloat, INFINITY));
  EXPECT_EQ(fill(c10::kHalf, 1.0), fill(c10::kHalf, 65504.0));
  EXPECT_NE(fill(c10::kHalf, 1.0), fill(c10::kHalf, 65505.0));
  EXPECT_NE(fill(c10::kChar, 127), fill(c10::kChar, 128));
  EXPECT_NE(fill(c10::kChar, -128), fill(c10::kChar, -129));
  EXPECT_NE(fill(c10::kByte, 1), fill(c10::kByte, -1));
}

TEST(ShapePattern, KeepsTheOrderOfStridesAndOfSizes) {
  auto patternOf = [](const at::Tensor& x) {
    Arguments arguments{x};
    return ShapePattern(OpCall(opNamed("neg"), arguments, c10::kCPU));
  };
  ShapePattern wide = patternOf(at::ones({3, 5}));
  EXPECT_EQ(wide.sizes, (std::vector<int64_t>{3, 5}));
  EXPECT_EQ(wide.orderKey, patternOf(at::ones({4, 9})).orderKey);
  EXPECT_EQ(wide.layoutKey, patternOf(at::ones({9, 4})).layoutKey);
  EXPECT_NE(wide.orderKey, patternOf(at::ones({9, 4})).orderKey);
  EXPECT_NE(wide.layoutKey, patternOf(at::ones({5, 3}).t()).layoutKey);
  EXPECT_NE(wide.layoutKey, patternOf(at::ones({1, 5})).layoutKey);
}

}  // namespace
}  // namespace bide
