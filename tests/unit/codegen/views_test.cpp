// Views, aliases and updates in place.
#include "tests/unit/codegen/graph_test.h"

namespace bide::test {
namespace {

using Views = GraphTest;
BIDE_ON_EACH_TARGET(Views);

TEST_P(Views, ReadsTransposesAndSlices) {
  for (DType dtype : {DType::Float32, DType::BFloat16}) {
    reset();
    View left = transposed(input({45, 33}, dtype));
    View right = slice(slice(input({40, 100}, dtype), 0, 3, 33), 1, 1, 45, 2);
    Values a = read(left), b = read(right);
    View y = op("sub.Tensor", {{"self", left}, {"other", right}}, {33, 45}, dtype);
    run({y});
    expect(y, [&](int64_t i) { return a[i] - b[i]; });
  }
}

TEST_P(Views, ReadsViewsOfResultsWithoutStoringThem) {
  View x = input({12, 20});
  Values a = read(slice(transposed(x), 0, 2, 9));
  View negated = op("neg", {{"self", x}}, x.sizes);
  View y = op("abs", {{"self", slice(transposed(negated), 0, 2, 9)}}, {9, 12});
  run({y});
  expect(y, [&](int64_t i) { return std::abs(a[i]); });
  EXPECT_EQ(launches(), 1);
}

TEST_P(Views, WritesThroughSlices) {
  for (auto [start, count, step] : {std::tuple(1, 2, 1), {3, 30, 1}, {0, 20, 2}, {1, 13, 3}, {39, 1, 1}}) {
    SCOPED_TRACE(count);
    reset();
    View x = input({7, 40});
    Values a = read(x);
    record("neg_", {{"self!", slice(x, 1, start, count, step)}});
    View y = op("mul.Scalar", {{"self", x}, {"other", 2}}, x.sizes);
    run({y});
    for (int i = 0; i < 7 * count; ++i) a[(i / count * 40) + start + (i % count * step)] *= -1;
    expect(x, a);
    expect(y, [&](int64_t i) { return 2 * a[i]; });
  }
}

TEST_P(Views, UpdatesInPlaceAfterEarlierReaders) {
  View x = input({50, 50});
  Values a = read(x), flipped = read(transposed(x));
  View before = op("neg", {{"self", transposed(x)}}, x.sizes);
  record("mul_.Scalar", {{"self!", x}, {"other", 4}});
  run({before});
  expect(before, [&](int64_t i) { return -flipped[i]; });
  expect(x, [&](int64_t i) { return 4 * a[i]; });
}

TEST_P(Views, UpdateNeedsNoCopy) {
  View x = input({1000}), y = input({1000});
  Values a = read(x), b = read(y);
  record("mul_.Scalar", {{"self!", x}, {"other", 2}});
  record("add_.Tensor", {{"self!", x}, {"other", y}});
  run();
  expect(x, [&](int64_t i) { return (2 * a[i]) + b[i]; });
  EXPECT_EQ(plan.steps.size(), 1);
}

TEST_P(Views, UpdateReadsItsOwnTranspose) {
  View x = input({70, 70});
  Values a = read(x), b = read(transposed(x));
  record("sub_.Tensor", {{"self!", x}, {"other", op("clone", {{"self", transposed(x)}}, x.sizes)}});
  run();
  expect(x, [&](int64_t i) { return a[i] - b[i]; });
}

TEST_P(Views, ShiftsWithinABuffer) {
  for (int64_t count : {100, 2999}) {
    reset();
    View x = input({3000});
    Values a = read(x);
    record("copy_",
           {{"self!", slice(x, 0, 1, count)}, {"src", op("clone", {{"self", slice(x, 0, 0, count)}}, {count})}});
    run();
    expect(x, [&](int64_t i) { return a[i >= 1 && i <= count ? i - 1 : i]; });
  }
}

TEST_P(Views, SwapsTwoInputs) {
  View x = input({19}), y = input({19});
  Values a = read(x), b = read(y);
  View saved = op("clone", {{"self", x}}, {19});
  record("copy_", {{"self!", x}, {"src", y}});
  record("copy_", {{"self!", y}, {"src", saved}});
  run({saved});
  expect(x, b);
  expect(y, a);
  expect(saved, a);
  EXPECT_NE(plan.results[saved.buffer], y.buffer);
}

TEST_P(Views, Concatenates) {
  for (int pieces : {2, 10}) {
    reset();
    std::vector<View> parts;
    std::vector<Values> values;
    for (int i = 0; i < pieces; ++i) values.push_back(read(parts.emplace_back(input({30, 21}, DType::BFloat16))));
    View y = op("cat", {{"tensors", parts}, {"dim", 1}}, {30, 21 * pieces}, DType::BFloat16);
    run({y});
    expect(y, [&](int64_t i) { return values[i / 21 % pieces][(i / 21 / pieces * 21) + (i % 21)]; });
  }
}

TEST_P(Views, SymbolicOffsets) {
  for (int64_t offset : {0, 3, 250}) {
    reset();
    View x = input({400}), y = input({400});
    Size start = symbol(offset);
    Values a = read(x), b = read(y);
    View negated = op("neg", {{"self", x}}, {400});
    record("add_.Tensor", {{"self!", strided(y, {150}, {1}, start)}, {"other", strided(negated, {150}, {1}, start)}});
    run();
    expect(y, [&](int64_t i) { return i >= offset && i < offset + 150 ? b[i] - a[i] : b[i]; });
  }
  EXPECT_EQ(plan.kernelsCompiled, 0);
}

TEST_P(Views, EagerKernelsRunBetweenGeneratedOnes) {
  View x = input({6, 4});
  Values a = read(transposed(x));
  View negated = op("neg", {{"self", x}}, x.sizes);
  View same = op("unknown", {{"self", transposed(negated)}}, {4, 6});
  View y = op("mul.Scalar", {{"self", same}, {"other", 2}}, {4, 6});
  machine.call = [&](const Plan::Call& call) {
    EXPECT_EQ(call.node, 1);
    machine.write(call.results[0], machine.read(call.operands[0]));
  };
  run({y});
  expect(y, [&](int64_t i) { return -2 * a[i]; });
}

TEST_P(Views, EagerKernelWritesTwoViewsOfOneBuffer) {
  View x = input({5}, DType::Float32, {1, 2, 3, 4, 5});
  record("unknown_", {{"self!", std::vector{slice(x, 0, 0, 2), slice(x, 0, 3, 2)}}});
  machine.call = [&](const Plan::Call& call) {
    for (const View& operand : call.operands) machine.write(operand, {8, 9});
  };
  run();
  expect(x, {8, 9, 3, 8, 9});
  EXPECT_EQ(copies(), 0);
}

}  // namespace
}  // namespace bide::test
