#include "tracer/ops/shape_pattern.h"

namespace bide {
namespace {

void keepDistinctAboveOne(std::vector<int64_t>& values) {
  std::erase_if(values, [](int64_t value) { return value <= 1; });
  std::ranges::sort(values);
  values.erase(std::ranges::unique(values).begin(), values.end());
}

int64_t rankAmong(const std::vector<int64_t>& distinct, int64_t value) {
  return value <= 1 ? value : 2 + (std::ranges::lower_bound(distinct, value) - distinct.begin());
}

}  // namespace

void appendLayoutKey(const Layout& layout, std::vector<int64_t>& words) {
  words.push_back(std::ssize(layout.sizes));
  for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    if (layout.sizes[dim] <= 1) {
      words.push_back(~layout.sizes[dim]);
      continue;
    }
    int64_t smaller = 0;
    for (size_t other = 0; other < layout.sizes.size(); ++other)
      smaller += layout.sizes[other] > 1 && layout.strides[other] < layout.strides[dim] ? 1 : 0;
    words.push_back((smaller * 3) + std::min<int64_t>(layout.strides[dim], 2));
  }
}

std::optional<size_t> innerDimension(const Layout& layout, size_t dim) {
  for (size_t inner = 0; inner < layout.sizes.size(); ++inner) {
    if (layout.sizes[inner] > 1 && layout.strides[inner] != 0 &&
        layout.strides[inner] * layout.sizes[inner] == layout.strides[dim]) {
      return inner;
    }
  }
  return std::nullopt;
}

ShapePattern::ShapePattern(const OpCall& call) {
  const CallKey& key = call.key();
  layoutKey = {{key.structure().begin(), key.structure().end()},
               {key.numberRanges().begin(), key.numberRanges().end()}};
  sizes.assign(key.sizeArguments().begin(), key.sizeArguments().end());
  std::vector<int64_t> strides;
  c10::SmallVector<Layout, 4> layouts;
  for (const at::Tensor* operand : call.operands) {
    appendLayoutKey(layouts.emplace_back(Layout::of(*operand)), layoutKey.words);
    sizes.insert(sizes.end(), operand->sizes().begin(), operand->sizes().end());
    strides.insert(strides.end(), operand->strides().begin(), operand->strides().end());
  }
  keepDistinctAboveOne(sizes);
  keepDistinctAboveOne(strides);
  orderKey = layoutKey;
  std::vector<int64_t>& words = orderKey.words;
  for (int64_t argument : key.sizeArguments()) words.push_back(rankAmong(sizes, argument));
  for (const Layout& layout : layouts) {
    for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
      words.insert(words.end(), {rankAmong(sizes, layout.sizes[dim]), rankAmong(strides, layout.strides[dim]),
                                 static_cast<int64_t>(innerDimension(layout, dim).value_or(dim))});
    }
  }
}

}  // namespace bide
