#include "ir/expr.h"

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <random>

#include "llvm/Support/MathExtras.h"

namespace bide {

// NOLINTNEXTLINE(readability-identifier-naming): GoogleTest looks it up by name.
static void PrintTo(const Expr& expr, std::ostream* stream) { *stream << expr.str(); }

namespace {

const Expr d0 = Expr::dim(0), d1 = Expr::dim(1), s0 = Expr::symbol(0), s1 = Expr::symbol(1);

struct Point {
  std::array<int64_t, 2> symbols;
  std::array<int64_t, 3> dims;
};

int64_t evaluate(const Expr& expr, const Point& point) {
  int64_t sum = expr.constantPart();
  for (const Term& term : expr.terms()) {
    int64_t value = term.coefficient;
    for (const Atom& atom : term.factors) {
      switch (atom.kind) {
        case Atom::Kind::Dim: value *= point.dims.at(atom.index); break;
        case Atom::Kind::Symbol: value *= point.symbols.at(atom.index); break;
        case Atom::Kind::Div:
          value *= llvm::divideFloorSigned(evaluate(atom.lhs, point), evaluate(atom.rhs, point));
          break;
        case Atom::Kind::Mod: value *= llvm::mod(evaluate(atom.lhs, point), evaluate(atom.rhs, point)); break;
      }
    }
    sum += value;
  }
  return sum;
}

/// An expression as the library simplifies it, and what it should mean.
struct Sample {
  Expr expr;
  std::function<int64_t(const Point&)> meaning;
};

/// Random expressions over three dimensions of random extents.
class Sampler {
 public:
  explicit Sampler(int seed) : random_(seed) {
    for (int dim = 0; dim < 3; ++dim) ranges.add(size());
  }

  Expr size() {
    const Exprs sizes{1, 2, 3, 4, 6, 8, 12, 24, s0, s1, s0 * 4, s0 + 1, s0 * s1};
    return sizes[pick(std::ssize(sizes))];
  }

  Sample sample(int depth) {
    if (depth == 0) {
      Expr leaf = pick(4) == 0 ? Expr(pick(13) - 6) : Expr::dim(pick(3));
      return {leaf, [=](const Point& at) { return evaluate(leaf, at); }};
    }
    Sample a = sample(depth - 1), b = sample(pick(depth));
    Expr n = size();
    switch (pick(6)) {
      case 0: return {a.expr - b.expr, [=](const Point& at) { return a.meaning(at) - b.meaning(at); }};
      case 1:
        return {ranges.div(a.expr, n),
                [=](const Point& at) { return llvm::divideFloorSigned(a.meaning(at), evaluate(n, at)); }};
      case 2:
        return {ranges.mod(a.expr, n), [=](const Point& at) { return llvm::mod(a.meaning(at), evaluate(n, at)); }};
      case 3: return {ranges.div(a.expr, n) * n + ranges.mod(a.expr, n), a.meaning};
      default:
        return {a.expr * n + b.expr,
                [=](const Point& at) { return (a.meaning(at) * evaluate(n, at)) + b.meaning(at); }};
    }
  }

  /// Mistaken bounds show at the ends of a range, so half of the points are there.
  Point point() {
    Point at{.symbols = {1 + pick(7), 1 + pick(7)}};
    for (int dim = 0; dim < 3; ++dim) {
      int64_t extent = evaluate(ranges.extents()[dim], at);
      at.dims.at(dim) = pick(2) == 0 ? pick(extent) : pick(2) * (extent - 1);
    }
    return at;
  }

  Ranges ranges;

 private:
  int pick(int64_t count) { return static_cast<int>(random_() % count); }
  std::mt19937 random_;
};

constexpr int kSeeds = 4000;
constexpr int kPoints = 20;

TEST(Expr, EqualPolynomialsAreEqual) {
  Expr product = (d0 + s0) * (d0 - s0);
  EXPECT_EQ(product, d0 * d0 - s0 * s0);
  EXPECT_EQ(hash_value(product), hash_value(d0 * d0 - s0 * s0));
  EXPECT_TRUE((d0 + 3 - d0).isConstant());
  EXPECT_NE(d0, s0);
}

TEST(Expr, DividesExactlyOrNotAtAll) {
  EXPECT_EQ((s0 * s1 * 6 + s0 * 2).exactDiv(s0 * 2), s1 * 3 + 1);
  EXPECT_EQ((d0 * (s0 + 1)).exactDiv(s0 + 1), d0);
  EXPECT_FALSE((s0 * 4 + 2).exactDiv(4));
  EXPECT_FALSE(s0.exactDiv(0));
}

TEST(Expr, FindsStrides) {
  Expr address = d0 * s0 * 4 + Ranges().div(d1, 2);
  EXPECT_EQ(address.strideOf(0), s0 * 4);
  EXPECT_FALSE(address.strideOf(1));
  EXPECT_EQ(address.strideOf(2), Expr(0));
}

TEST(Ranges, RemovesDivisionsThatExtentsDecide) {
  Ranges ranges({s1, s0});
  EXPECT_EQ(ranges.div(d0 * s0 + d1, s0), d0);
  EXPECT_EQ(ranges.mod(d0 * s0 + d1, s0), d1);
  EXPECT_EQ(Ranges({100, 4}).div(d0 * 4 + d1, 12), Ranges().div(d0, 3));
  EXPECT_TRUE(ranges.isWithin(d0 * s0 + d1, s0 * s1));
  EXPECT_FALSE(ranges.isWithin(d0 * s0 + d1 + 1, s0 * s1));
}

TEST(Ranges, UndoesAReshape) {
  for (const Exprs& sizes : {Exprs{2, 3, 4}, Exprs{5, 1, 7, 2}, Exprs{s0, 8, s1}}) {
    Exprs strides = contiguousStrides(sizes);
    Ranges flat(product(sizes));
    EXPECT_EQ(flat.substitute(dot(identityIndex(sizes.size()), strides), flat.delinearize(d0, sizes, strides)), d0);
  }
}

TEST(Ranges, SimplifyingKeepsValues) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    Sampler sampler(seed);
    Sample sample = sampler.sample(4);
    Expr recombined = sampler.ranges.substitute(sample.expr, identityIndex(3));
    for (int i = 0; i < kPoints; ++i) {
      Point at = sampler.point();
      ASSERT_EQ(evaluate(sample.expr, at), sample.meaning(at)) << "seed " << seed << ": " << sample.expr.str();
      ASSERT_EQ(evaluate(recombined, at), sample.meaning(at)) << "seed " << seed << ": " << recombined.str();
    }
  }
}

TEST(Ranges, SubstitutingComposes) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    Sampler sampler(seed);
    Expr outer = sampler.sample(2).expr;
    Exprs inner{sampler.sample(2).expr, sampler.sample(1).expr, sampler.sample(2).expr};
    Expr composed = sampler.ranges.substitute(outer, inner);
    for (int i = 0; i < kPoints; ++i) {
      Point at = sampler.point();
      Point moved{at.symbols, {evaluate(inner[0], at), evaluate(inner[1], at), evaluate(inner[2], at)}};
      ASSERT_EQ(evaluate(composed, at), evaluate(outer, moved)) << "seed " << seed << ": " << composed.str();
    }
  }
}

TEST(Ranges, ClaimsOnlyWhatHoldsEverywhere) {
  int claims = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Sampler sampler(seed);
    Expr expr = sampler.sample(3).expr;
    for (const Expr& claimed : {expr, sampler.size() - expr, sampler.size() * sampler.size() - expr - 1}) {
      if (!sampler.ranges.isNonNegative(claimed)) continue;
      ++claims;
      for (int i = 0; i < kPoints; ++i) {
        ASSERT_GE(evaluate(claimed, sampler.point()), 0) << "seed " << seed << ": " << claimed.str();
      }
    }
  }
  EXPECT_GT(claims, kSeeds / 2);
}

}  // namespace
}  // namespace bide
