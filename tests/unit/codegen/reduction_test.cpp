#include "tests/unit/codegen/graph_test.h"

namespace bide::test {
namespace {

using Reductions = GraphTest;
BIDE_ON_EACH_TARGET(Reductions);

using Ints = std::vector<int>;
using Sizes = std::initializer_list<std::pair<int, int>>;

/// `count` sums, where `term(i)` of `terms` goes to sum `into(i)`.
Values sums(int64_t count, int64_t terms, auto into, auto term) {
  Values totals(count);
  for (int64_t i = 0; i < terms; ++i) totals[into(i)] += term(i);
  return totals;
}

Values rowSums(int64_t rows, int64_t columns, auto term) {
  return sums(rows, rows * columns, [&](int64_t i) { return i / columns; }, term);
}

Values columnSums(int64_t rows, int64_t columns, auto term) {
  return sums(columns, rows * columns, [&](int64_t i) { return i % columns; }, term);
}

/// Small whole numbers, whose sums are exact in any order.
Values wholeNumbers(std::mt19937& random, int64_t count) {
  Values values(count);
  for (double& value : values) value = static_cast<double>(random() % 15) - 7;
  return values;
}

TEST_P(Reductions, SumsRows) {
  for (auto [rows, columns] :
       Sizes{{5, 3}, {37, 7}, {9, 64}, {5, 131}, {3, 1536}, {9, 20001}, {2, 70001}, {1, 65536}}) {
    SCOPED_TRACE(columns);
    reset();
    Values a = wholeNumbers(random, int64_t{rows} * columns);
    View y = op("sum.dim_IntList", {{"self", input({rows, columns}, DType::Float32, a)}, {"dim", Ints{-1}}}, {rows});
    run({y});
    expect(y, rowSums(rows, columns, [&](int64_t i) { return a[i]; }));
  }
}

TEST_P(Reductions, SumsColumns) {
  for (auto [rows, columns] :
       Sizes{{3, 5}, {37, 7}, {100, 64}, {300, 131}, {2050, 2}, {1501, 37}, {1100, 260}, {70, 4100}}) {
    SCOPED_TRACE(columns);
    reset();
    Values a = wholeNumbers(random, int64_t{rows} * columns);
    View y = op("sum.dim_IntList", {{"self", input({rows, columns}, DType::Float32, a)}, {"dim", Ints{0}}}, {columns});
    run({y});
    expect(y, columnSums(rows, columns, [&](int64_t i) { return a[i]; }));
  }
}

TEST_P(Reductions, SumsOuterAndInnerDimensionsOfAnyDtype) {
  for (DType dtype : {DType::BFloat16, DType::Float64, DType::Int64}) {
    reset();
    Values a = wholeNumbers(random, int64_t{6} * 5 * 70);
    View x = input({6, 5, 70}, dtype, a);
    View sides = op("sum.dim_IntList", {{"self", x}, {"dim", Ints{0, 2}}}, {5}, dtype);
    View middle = op("sum.dim_IntList", {{"self", x}, {"dim", Ints{1}}}, {6, 70}, dtype);
    View all = op("sum", {{"self", x}}, {}, dtype);
    run({sides, middle, all});
    auto term = [&](int64_t i) { return a[i]; };
    expect(sides, sums(5, 2100, [](int64_t i) { return i / 70 % 5; }, term));
    expect(middle, sums(420, 2100, [](int64_t i) { return (i / 350 * 70) + (i % 70); }, term));
    expect(all, rowSums(1, 2100, term));
  }
}

TEST_P(Reductions, SymbolicSizes) {
  for (auto [rows, columns] : Sizes{{1, 1}, {7, 33}, {130, 300}}) {
    SCOPED_TRACE(columns);
    reset();
    Values a = wholeNumbers(random, int64_t{rows} * columns);
    View x = input({symbol(rows), symbol(columns)}, DType::Float32, a);
    View byRow = op("sum.dim_IntList", {{"self", x}, {"dim", Ints{1}}}, {x.sizes[0]});
    View byColumn = op("sum.dim_IntList", {{"self", x}, {"dim", Ints{0}}}, {x.sizes[1]});
    run({byRow, byColumn});
    expect(byRow, rowSums(rows, columns, [&](int64_t i) { return a[i]; }));
    expect(byColumn, columnSums(rows, columns, [&](int64_t i) { return a[i]; }));
  }
}

TEST_P(Reductions, ExtremesPassNanOnAndTakeTheFirstPosition) {
  Values a(300, -5);
  a[40] = a[70] = -1;
  a[110] = 9;
  a[150] = NAN;
  View x = input({3, 100}, DType::Float32, a), largest = fresh({3}), where = fresh({3}, DType::Int64);
  record("max.dim", {{"self", x}, {"dim", 1}}, {largest, where});
  View positive = op("gt.Scalar", {{"self", x}, {"other", 0}}, x.sizes, DType::Bool);
  View any = op("any.dim", {{"self", positive}, {"dim", 1}}, {3}, DType::Bool);
  run({largest, where, any});
  expect(largest, {-1, NAN, -5});
  expect(where, {40, 50, 0});
  expect(any, {0, 1, 0});
}

TEST_P(Reductions, Softmax) {
  for (auto [rows, columns] : Sizes{{11, 10}, {6, 128}, {5, 1001}, {9, 17003}}) {
    SCOPED_TRACE(columns);
    reset();
    View x = input({rows, columns}, DType::Float32, {-INFINITY, 30});
    Values a = read(x);
    View y = op("_softmax", {{"self", x}, {"dim", -1}, {"half_to_float", false}}, x.sizes);
    View z = op("mul.Scalar", {{"self", y}, {"other", columns}}, x.sizes);
    run({z});
    Values totals = rowSums(rows, columns, [&](int64_t i) { return std::exp(a[i]); });
    expect(z, [&](int64_t i) { return std::exp(a[i]) / totals[i / columns] * columns; }, 1e-5);
    EXPECT_EQ(launches(), 1);
  }
}

TEST_P(Reductions, NormalizesRowsInPlace) {
  View x = input({10, 200});
  Values a = read(x);
  View mean = op("mean.dim", {{"self", x}, {"dim", Ints{1}}, {"keepdim", true}}, {10, 1});
  record("sub_.Tensor", {{"self!", x}, {"other", mean}});
  run();
  Values totals = rowSums(10, 200, [&](int64_t i) { return a[i]; });
  expect(x, [&](int64_t i) { return a[i] - (totals[i / 200] / 200); }, 1e-6);
  EXPECT_EQ(plan.steps.size(), 1);
}

TEST_P(Reductions, LayerNorm) {
  for (auto [rows, columns] : Sizes{{7, 24}, {5, 768}, {3, 333}}) {
    SCOPED_TRACE(columns);
    reset();
    View x = input({rows, columns}), weight = input({columns}), bias = input({columns});
    View y = fresh(x.sizes), mean = fresh({rows, 1}), rstd = fresh({rows, 1});
    Values a = read(x), w = read(weight), b = read(bias);
    record(
        "native_layer_norm",
        {{"input", x}, {"normalized_shape", Ints{columns}}, {"weight", weight}, {"bias", bias}, {"eps", Scalar{1e-5}}},
        {y, mean, rstd});
    run({y, mean, rstd});
    Values m = rowSums(rows, columns, [&](int64_t i) { return a[i] / columns; });
    Values r = rowSums(rows, columns, [&](int64_t i) { return std::pow(a[i] - m[i / columns], 2) / columns; });
    for (double& variance : r) variance = 1 / std::sqrt(variance + 1e-5);
    expect(mean, m, 1e-6);
    expect(rstd, r, 1e-6);
    expect(
        y, [&](int64_t i) { return ((a[i] - m[i / columns]) * r[i / columns] * w[i % columns]) + b[i % columns]; },
        1e-5);
    EXPECT_EQ(launches(), 1);
  }
}

TEST_P(Reductions, LayerNormBackward) {
  for (auto [rows, columns] : Sizes{{7, 24}, {1030, 40}, {1027, 131}, {1025, 320}}) {
    SCOPED_TRACE(columns);
    reset();
    View grad = input({rows, columns}), x = input(grad.sizes), weight = input({columns});
    View mean = input({rows, 1}), rstd = input({rows, 1});
    View dx = fresh(x.sizes), dw = fresh({columns}), db = fresh({columns});
    Values g = read(grad), a = read(x), w = read(weight), m = read(mean), r = read(rstd);
    record("native_layer_norm_backward",
           {{"grad_out", grad},
            {"input", x},
            {"normalized_shape", Ints{columns}},
            {"mean", mean},
            {"rstd", rstd},
            {"weight", weight},
            {"output_mask", Ints{1, 1, 1}}},
           {dx, dw, db});
    run({dx, dw, db});
    auto normalized = [&](int64_t i) { return (a[i] - m[i / columns]) * r[i / columns]; };
    auto weighted = [&](int64_t i) { return g[i] * w[i % columns]; };
    Values plain = rowSums(rows, columns, weighted);
    Values projected = rowSums(rows, columns, [&](int64_t i) { return weighted(i) * normalized(i); });
    expect(
        dx,
        [&](int64_t i) {
          int64_t row = i / columns;
          return (weighted(i) - ((plain[row] + (normalized(i) * projected[row])) / columns)) * r[row];
        },
        1e-4);
    expect(dw, columnSums(rows, columns, [&](int64_t i) { return g[i] * normalized(i); }), 1e-4);
    expect(db, columnSums(rows, columns, [&](int64_t i) { return g[i]; }), 1e-4);
    if (rows > 1024) EXPECT_EQ(launchesUsing(grad), 1);
  }
}

}  // namespace
}  // namespace bide::test
