// The search for shared elements, against listing every element.
#include "tracer/ops/overlap.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace bide {
namespace {

Layout randomLayout(std::mt19937& random) {
  Layout layout{c10::kFloat};
  for (size_t rank = random() % 4; rank > 0; --rank) {
    layout.sizes.push_back(random() % 5);
    layout.strides.push_back(random() % 13);
  }
  return layout;
}

std::vector<int64_t> addressesOf(const Layout& layout, int64_t offset) {
  std::vector<int64_t> addresses{offset};
  for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    for (int64_t start : std::exchange(addresses, {})) {
      for (int64_t i = 0; i < layout.sizes[dim]; ++i) addresses.push_back(start + (i * layout.strides[dim]));
    }
  }
  return addresses;
}

constexpr int kTrials = 20'000;

TEST(Overlap, WithinAViewIsExact) {
  std::mt19937 random(0);
  int overlapping = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    Layout layout = randomLayout(random);
    std::vector<int64_t> addresses = addressesOf(layout, 0);
    bool repeats = std::set(addresses.begin(), addresses.end()).size() < addresses.size();
    ASSERT_EQ(mayOverlapItself(layout), repeats) << layout.sizes << layout.strides;
    overlapping += repeats ? 1 : 0;
  }
  EXPECT_GT(overlapping, kTrials / 20);
}

TEST(Overlap, BetweenViewsIsNeverMissedAndSeldomImagined) {
  std::mt19937 random(1);
  int overlapping = 0;
  int imagined = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    Layout a = randomLayout(random);
    Layout b = randomLayout(random);
    int64_t aOffset = random() % 12;
    int64_t bOffset = random() % 12;
    std::vector<int64_t> ofA = addressesOf(a, aOffset);
    bool shared = std::ranges::find_first_of(ofA, addressesOf(b, bOffset)) != ofA.end();
    bool answer = mayOverlap(a, aOffset, b, bOffset);
    ASSERT_TRUE(answer || !shared) << a.sizes << a.strides << aOffset << b.sizes << b.strides << bOffset;
    overlapping += shared ? 1 : 0;
    imagined += answer && !shared ? 1 : 0;
  }
  EXPECT_GT(overlapping, kTrials / 20);
  EXPECT_LT(imagined, kTrials / 1000);
}

TEST(Overlap, InterleavedHalvesOfALargeMatrixAreApart) {
  Layout half{c10::kFloat, {4096, 2048}, {4096, 2}};
  EXPECT_FALSE(mayOverlap(half, 0, half, 1));
  EXPECT_TRUE(mayOverlap(half, 0, half, 2));
}

}  // namespace
}  // namespace bide
