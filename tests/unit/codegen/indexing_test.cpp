// Gathers and scatters, and their index checks.
#include "tests/unit/codegen/graph_test.h"

namespace bide::test {
namespace {

using Indexing = GraphTest;
BIDE_ON_EACH_TARGET(Indexing);

TEST_P(Indexing, SelectsRows) {
  for (int columns : {1, 5, 64, 131}) {
    SCOPED_TRACE(columns);
    reset();
    Values rows{8, 0, 3, 3, 7};
    View table = input({9, columns}), index = input({5}, DType::Int64, rows);
    Values a = read(table);
    View y = op("index_select", {{"self", table}, {"dim", 0}, {"index", index}}, {5, columns});
    run({y});
    expect(y, [&](int64_t i) { return a[(static_cast<int64_t>(rows[i / columns]) * columns) + (i % columns)]; });
    EXPECT_TRUE(machine.failedNodes.empty());
  }
}

TEST_P(Indexing, GathersFromAValueThatIsNeverStored) {
  Values picks(63);
  for (double& pick : picks) pick = static_cast<double>(random() % 50);
  View x = input({3, 50}, DType::BFloat16), index = input({3, 21}, DType::Int64, picks);
  Values a = read(x);
  View negated = op("neg", {{"self", x}}, x.sizes, x.dtype);
  View y = op("gather", {{"self", negated}, {"dim", 1}, {"index", index}}, index.sizes, x.dtype);
  run({y});
  expect(y, [&](int64_t i) { return -a[(i / 21 * 50) + static_cast<int64_t>(picks[i])]; });
  EXPECT_EQ(launches(), 1);
  EXPECT_TRUE(machine.failedNodes.empty());
}

TEST_P(Indexing, NegativeIndicesCountFromTheEnd) {
  View x = input({4}, DType::Float32, {10, 11, 12, 13}), index = input({3}, DType::Int32, {-1, -4, 2});
  View y = op("index.Tensor", {{"self", x}, {"indices", std::vector{index}}}, {3});
  run({y});
  expect(y, {13, 10, 12});
  EXPECT_TRUE(machine.failedNodes.empty());
}

TEST_P(Indexing, BadGatherNamesItsNode) {
  for (auto [size, bad] : {std::pair(6, 6.0), {6, -1.0}, {6, 0x1p32}, {1, 1.0}}) {
    SCOPED_TRACE(testing::Message() << bad << " of " << size);
    reset();
    View x = input({size, 8});
    auto select = [&](double row) {
      return op("index_select", {{"self", x}, {"dim", 0}, {"index", input({3}, DType::Int64, {0, row, 0})}}, {3, 8});
    };
    run({select(0), select(bad), select(size - 1)});
    EXPECT_EQ(machine.failedNodes, std::vector{1});
  }
}

TEST_P(Indexing, BadGatherFromAConstantIsReported) {
  View zeros = fresh({6});
  record("zero_", {{"self!", zeros}});
  run({op("gather", {{"self", zeros}, {"dim", 0}, {"index", input({2}, DType::Int64, {0, 6})}}, {2})});
  EXPECT_EQ(machine.failedNodes, std::vector{1});
}

TEST_P(Indexing, ScatterAddsDuplicatesInPlace) {
  Values places(111);
  for (double& place : places) place = static_cast<double>(random() % 5);
  View x = input({3, 5}), source = input({3, 37}), index = input({3, 37}, DType::Int64, places);
  Values a = read(x), b = read(source);
  record("scatter_add_", {{"self!", x}, {"dim", 1}, {"index", index}, {"src", source}});
  run();
  for (int64_t i = 0; i < 111; ++i) a[(i / 37 * 5) + static_cast<int64_t>(places[i])] += b[i];
  expect(x, a, 1e-5);
  EXPECT_EQ(plan.steps.size(), 1);
}

TEST_P(Indexing, ScatterLeavesItsInputAlone) {
  View x = input({4}, DType::Float32, {1, 2, 3, 4}), index = input({2}, DType::Int64, {3, 1});
  View y = op("scatter.value", {{"self", x}, {"dim", 0}, {"index", index}, {"value", Scalar{9}}}, {4});
  run({y});
  expect(x, {1, 2, 3, 4});
  expect(y, {1, 9, 3, 9});
}

TEST_P(Indexing, BadScatterStaysInBounds) {
  View x = input({4, 20}), index = input({2}, DType::Int64, {2, 4});
  record("index_copy_", {{"self!", x}, {"dim", 0}, {"index", index}, {"source", input({2, 20})}});
  run();
  EXPECT_EQ(machine.failedNodes, std::vector{0});
}

TEST_P(Indexing, EmbeddingBackward) {
  Values rows{2, 0, 2, 1, 4};
  View grad = input({5, 50}, DType::BFloat16), index = input({5}, DType::Int64, rows);
  Values g = read(grad), wanted(300);
  View y = op("embedding_dense_backward",
              {{"grad_output", grad},
               {"indices", index},
               {"num_weights", 6},
               {"padding_idx", 1},
               {"scale_grad_by_freq", false}},
              {6, 50}, grad.dtype);
  run({y});
  for (int64_t i = 0; i < 250; ++i) {
    if (rows[i / 50] != 1) wanted[(static_cast<int64_t>(rows[i / 50]) * 50) + (i % 50)] += g[i];
  }
  expect(y, wanted);
}

TEST_P(Indexing, CrossEntropyAndItsGradient) {
  Values classes{3, -100, 300, 0, 17};
  View x = input({5, 301}), targets = input({5}, DType::Int64, classes), one = input({}, DType::Float32, {1});
  View loss = fresh({}), counted = fresh({});
  Values a = read(x), totals(5);
  View logs = op("_log_softmax", {{"self", x}, {"dim", 1}}, x.sizes);
  std::vector<Arg> args{{"self", logs}, {"target", targets}, {"reduction", 1}, {"ignore_index", -100}};
  record("nll_loss_forward", args, {loss, counted});
  args.insert(args.end(), {{"grad_output", one}, {"total_weight", counted}});
  View slope = op("nll_loss_backward", args, x.sizes);
  View dx = op("_log_softmax_backward_data", {{"grad_output", slope}, {"output", logs}, {"dim", 1}}, x.sizes);
  run({loss, dx});
  for (int64_t i = 0; i < std::ssize(a); ++i) totals[i / 301] += std::exp(a[i]);
  double mean = 0;
  for (int64_t row : {0, 2, 3, 4})
    mean += (std::log(totals[row]) - a[(row * 301) + static_cast<int64_t>(classes[row])]) / 4;
  expect(loss, Values{mean}, 1e-6);
  expect(
      dx,
      [&](int64_t i) {
        int64_t row = i / 301;
        return row == 1 ? 0
                        : ((std::exp(a[i]) / totals[row]) - (static_cast<double>(i % 301) == classes[row] ? 1 : 0)) / 4;
      },
      1e-6);
  EXPECT_TRUE(machine.failedNodes.empty());
}

}  // namespace
}  // namespace bide::test
