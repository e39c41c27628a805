// Metadata that is inferred for new sizes, against what the eager kernel gives.
#include "tests/unit/tracer/recording.h"

namespace bide {
namespace {

using MakeArguments = std::function<Arguments(int64_t, int64_t)>;

/// Shows the cache `lessons` shapes, and returns whether it then infers the results of another, correctly.
bool infersAfter(int lessons, const OpInfo& op, const MakeArguments& make) {
  OpMetaCache cache;
  for (int i = 0; i < lessons; ++i) {
    Arguments arguments = make(3 + i, 7 + (2 * i));
    OpCall call(op, arguments, c10::kCPU);
    cache.learn(learn(call), ShapePattern(call));
  }
  Arguments arguments = make(11, 29);
  OpCall call(op, arguments, c10::kCPU);
  if (!cache.infer(call, ShapePattern(call))) return false;
  EXPECT_EQ(cache.find(call.key())->results, learn(call)->results);
  return true;
}

Arguments transposed(int64_t rows, int64_t columns) { return {at::ones({columns, rows}).t()}; }

TEST(ShapeRule, IsUsedOnlyOnceASecondShapeHasConfirmedIt) {
  EXPECT_FALSE(infersAfter(1, opNamed("neg"), transposed));
  EXPECT_TRUE(infersAfter(2, opNamed("neg"), transposed));
}

TEST(ShapeRule, TakesSizesFromSeveralOperands) {
  EXPECT_TRUE(infersAfter(2, opNamed("mm"),
                          [](int64_t m, int64_t n) { return Arguments{at::ones({m, 2}), at::ones({2, n})}; }));
  EXPECT_TRUE(infersAfter(2, opNamed("add", "Tensor"),
                          [](int64_t m, int64_t n) { return Arguments{at::ones({m, 1}), at::ones({n}), 1}; }));
}

TEST(ShapeRule, AddsUpTheSizesOfACat) {
  EXPECT_TRUE(infersAfter(2, opNamed("cat"), [](int64_t m, int64_t n) {
    return Arguments{std::vector{at::ones({m, 2}), at::ones({n, 2})}, 0};
  }));
}

TEST(ShapeRule, IsNotGuessedForAnOpThatComputesItsSizes) {
  EXPECT_FALSE(infersAfter(3, opNamed("reflection_pad1d"), [](int64_t m, int64_t n) {
    return Arguments{at::ones({m, n}), std::vector<int64_t>{2, 2}};
  }));
}

}  // namespace
}  // namespace bide
