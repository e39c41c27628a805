// Fitting sizes and offsets to symbols, and following a graph while it is recorded.
#include "tests/unit/tracer/recording.h"
#include "tracer/execute/prefix_matcher.h"

namespace bide {
namespace {

class Fitting : public Recording {
 protected:
  /// Its sizes are m, n, m + n, and 8 times each.
  void recordJoin(int64_t m, int64_t n) {
    discard();
    negate(record(opNamed("cat"), {std::vector{at::ones({m, 8}), at::ones({n, 8})}, 0}));
  }

  void recordSlices(int64_t first, int64_t second) {
    discard();
    at::Tensor x = at::ones({256});
    record(opNamed("mul", "Tensor"), {x.narrow(0, first, 4), x.narrow(0, second, 4)});
  }

  SymbolicSizes fit(std::initializer_list<std::pair<int64_t, int64_t>> samples) {
    SymbolicSizes sizes;
    for (auto [m, n] : samples) {
      recordJoin(m, n);
      sizes.generalize(Shape(graph()), SymbolicOffsets(graph()).sample());
    }
    return sizes;
  }
};

TEST_F(Fitting, FindsSumsAndProductsOfTwoSymbols) {
  SymbolicSizes sizes = fit({{3, 10}, {5, 13}, {6, 19}});
  recordJoin(7, 30);
  EXPECT_EQ(sizes.match(graph()), (std::vector<int64_t>{7, 30}));
}

TEST_F(Fitting, RefusesAGraphThatBreaksWhatTheSamplesHadInCommon) {
  SymbolicSizes equal = fit({{3, 3}, {5, 5}});
  SymbolicSizes multiplesOfEight = fit({{16, 3}, {24, 3}});
  recordJoin(17, 3);
  EXPECT_EQ(equal.match(graph()), std::nullopt);
  EXPECT_EQ(multiplesOfEight.match(graph()), std::nullopt);
  recordJoin(40, 3);
  EXPECT_EQ(multiplesOfEight.match(graph()).value().front(), 5);
}

TEST_F(Fitting, RefusesASizeThatHasGrownFarBeyondItsSamples) {
  SymbolicSizes sizes = fit({{3, 2}, {5, 2}});
  recordJoin(100'001, 2);
  EXPECT_EQ(sizes.match(graph()), std::nullopt);
}

TEST_F(Fitting, GivesOffsetsThatMoveTogetherOneSymbol) {
  recordSlices(0, 5);
  SymbolicOffsets offsets(graph());
  recordSlices(16, 21);
  EXPECT_EQ(offsets.match(graph()), std::nullopt);
  offsets.generalize(graph());
  recordSlices(48, 53);
  EXPECT_EQ(offsets.match(graph()), (std::vector<int64_t>{3}));
  EXPECT_EQ(offsets.of(1).evaluate(std::array<int64_t, 1>{3}), 53);
  recordSlices(48, 54);
  EXPECT_EQ(offsets.match(graph()), std::nullopt);
}

TEST_F(Fitting, ThePrefixMatcherFollowsAGraphUntilItDeparts) {
  negate(at::ones({4}), 3);
  Specialization expected(graph(), graph().liveness());
  discard();
  PrefixMatcher matcher(expected);
  at::Tensor x = negate(at::ones({4}), 2);
  EXPECT_TRUE(matcher.check(graph()));
  EXPECT_EQ(matcher.nodesConfirmed(), 2U);
  record(opNamed("sin"), {x});
  EXPECT_FALSE(matcher.check(graph()));
  discard();
  negate(at::ones({5}));
  EXPECT_FALSE(PrefixMatcher(expected).check(graph()));
}

}  // namespace
}  // namespace bide
