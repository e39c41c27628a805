#include "tests/unit/codegen/graph_test.h"

namespace bide::test {
namespace {

using Pointwise = GraphTest;
BIDE_ON_EACH_TARGET(Pointwise);

double f32(double value) { return roundTo(DType::Float32, value); }
double bf16(double value) { return roundTo(DType::BFloat16, value); }

TEST_P(Pointwise, AnyLength) {
  for (int64_t length : {1, 3, 16, 1031, 4096, 4099, 8192, 12301}) {
    SCOPED_TRACE(length);
    reset();
    View x = input({length}), y = input({length});
    Values a = read(x), b = read(y);
    View product = op("mul.Tensor", {{"self", x}, {"other", y}}, {length});
    View sum = op("add.Tensor", {{"self", product}, {"other", x}}, {length});
    run({sum});
    // Exact, so the product is rounded by itself.
    expect(sum, [&](int64_t i) { return f32(a[i] * b[i]) + a[i]; });
    EXPECT_EQ(launches(), 1);
  }
}

TEST_P(Pointwise, Broadcasts) {
  for (auto [rows, columns] : {std::pair(5, 3), {7, 64}, {9, 37}, {6, 131}, {3, 4101}, {1031, 128}}) {
    SCOPED_TRACE(columns);
    reset();
    View x = input({rows, columns}), bias = input({columns}), scale = input({rows, 1});
    Values a = read(x), b = read(bias), c = read(scale);
    View sum = op("add.Tensor", {{"self", x}, {"other", bias}}, x.sizes);
    View y = op("mul.Tensor", {{"self", sum}, {"other", scale}}, x.sizes);
    run({y});
    expect(y, [&](int64_t i) { return f32(a[i] + b[i % columns]) * c[i / columns]; });
    EXPECT_EQ(launches(), 1);
  }
}

TEST_P(Pointwise, RoundsEachOpToBFloat16) {
  View x = input({9, 301}, DType::BFloat16), y = input({301}, DType::BFloat16);
  Values a = read(x), b = read(y);
  View product = op("mul.Tensor", {{"self", x}, {"other", y}}, x.sizes, DType::BFloat16);
  View sum = op("add.Tensor", {{"self", product}, {"other", x}}, x.sizes, DType::BFloat16);
  run({sum});
  expect(sum, [&](int64_t i) { return bf16(a[i] * b[i % 301]) + a[i]; });
}

TEST_P(Pointwise, MixesDtypes) {
  View x = input({77}), n = input({77}, DType::Int64);
  Values a = read(x), b = read(n);
  View mask = op("gt.Tensor", {{"self", x}, {"other", n}}, {77}, DType::Bool);
  View picked = op("where.self", {{"condition", mask}, {"self", x}, {"other", n}}, {77});
  View wide = fresh({77}, DType::Float64);
  record("copy_", {{"self!", wide}, {"src", picked}});
  run({mask, wide});
  expect(mask, [&](int64_t i) { return a[i] > b[i]; });
  expect(wide, [&](int64_t i) { return std::max(a[i], b[i]); });
}

TEST_P(Pointwise, MathFunctions) {
  using Function = double (*)(double);
  const std::vector<std::pair<std::string, Function>> functions{
      {"exp", std::exp},     {"log", std::log},     {"sin", std::sin},
      {"tanh", std::tanh},   {"erf", std::erf},     {"sqrt", std::sqrt},
      {"log1p", std::log1p}, {"expm1", std::expm1}, {"rsqrt", [](double x) { return 1 / std::sqrt(x); }}};
  for (DType dtype : {DType::Float32, DType::Float64}) {
    reset();
    View x = input({35}, dtype, {0, -INFINITY, INFINITY, NAN, 1e-40, 88, -100, 1e6});
    Values a = read(x);
    std::vector<View> results;
    for (const auto& [name, function] : functions) results.push_back(op(name, {{"self", x}}, {35}, dtype));
    run(results);
    for (size_t f = 0; f < functions.size(); ++f) {
      SCOPED_TRACE(functions[f].first);
      expect(results[f], [&](int64_t i) { return functions[f].second(a[i]); }, dtype == DType::Float32 ? 5e-7 : 1e-14);
    }
  }
}

TEST_P(Pointwise, ScalarsComeAtRunTime) {
  for (double alpha : {0.25, -3.0}) {
    reset();
    View x = input({100}), y = input({100});
    Values a = read(x), b = read(y);
    View scaled = op("mul.Scalar", {{"self", x}, {"other", Scalar{2}}}, {100});
    View sum = op("add.Tensor", {{"self", scaled}, {"other", y}, {"alpha", Scalar{alpha}}}, {100});
    run({sum});
    expect(sum, [&](int64_t i) { return (2 * a[i]) + (alpha * b[i]); });
  }
  EXPECT_EQ(plan.kernelsCompiled, 0);
}

TEST_P(Pointwise, DropoutDrawsFromPhilox) {
  // Philox4x32-10's published words for a key and a counter of zero.
  const Values words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8};
  for (double keep : {0.39, 0.40, 0.61, 0.74, 0.89}) {
    reset();
    View x = input({4096}), y = fresh({4096}), mask = fresh({4096}, DType::Bool);
    Values a = read(x);
    record("native_dropout", {{"input", x}, {"p", 1 - keep}, {"philox_seed", 0}, {"philox_offset", 0}}, {y, mask});
    run({y, mask});
    Values kept = read(mask);
    expect(slice(mask, 0, 0, 4), [&](int64_t i) { return words[i] * 0x1p-32 < keep; });
    expect(y, [&](int64_t i) { return a[i] * kept[i] / keep; }, 1e-6);
    EXPECT_NEAR(static_cast<double>(std::ranges::count(kept, 1)) / 4096, keep, 0.03);
  }
}

TEST_P(Pointwise, SymbolicSizes) {
  for (auto [rows, columns] : {std::pair(1, 1), {3, 50}, {2, 4500}}) {
    reset();
    View x = input({symbol(rows), symbol(columns)}), bias = input({x.sizes[1]});
    Values a = read(x), b = read(bias);
    View y = op("sub.Tensor", {{"self", x}, {"other", bias}}, x.sizes);
    run({y});
    expect(y, [&](int64_t i) { return a[i] - b[i % columns]; });
  }
  EXPECT_EQ(plan.kernelsCompiled, 0);
}

TEST_P(Pointwise, ForeachUpdatesShareLaunches) {
  std::vector<View> weights, grads;
  std::vector<Values> a, b;
  for (int i = 0; i < 20; ++i) {
    a.push_back(read(weights.emplace_back(input({i % 2 == 0 ? 33 : 1100}))));
    b.push_back(read(grads.emplace_back(input(weights.back().sizes))));
  }
  record("_foreach_mul_.Scalar", {{"self!", weights}, {"scalar", Scalar{0.5}}});
  record("_foreach_add_.List", {{"self!", weights}, {"other", grads}, {"alpha", Scalar{-0.25}}});
  run();
  for (int t = 0; t < 20; ++t) expect(weights[t], [&](int64_t i) { return (a[t][i] / 2) - (b[t][i] / 4); });
  EXPECT_LE(launches(), onGpu() ? 2 : 20);
  EXPECT_EQ(copies(), 0);
}

}  // namespace
}  // namespace bide::test
