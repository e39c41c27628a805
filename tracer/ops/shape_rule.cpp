#include "tracer/ops/shape_rule.h"

#include <c10/util/safe_numerics.h>

#include <numeric>
#include "runtime/capacity.h"

namespace bide {
namespace {

/// The layouts of the new results, and then of the outputs that the op resizes.
template <typename MaybeConst>
auto layoutsMadeBy(MaybeConst& meta) {
  c10::SmallVector<decltype(&meta.results[0].layout), 4> layouts;
  for (auto& result : meta.results) layouts.push_back(&result.layout);
  for (auto& operand : meta.operands) {
    if (operand.resized) layouts.push_back(&*operand.resized);
  }
  return layouts;
}

int64_t sumAlong(const OpMeta& meta, size_t rank, size_t dim) {
  int64_t sum = 0;
  for (const OpMeta::Operand& operand : meta.operands) {
    if (!operand.written && operand.layout.sizes.size() == rank) sum += operand.layout.sizes[dim];
  }
  return sum;
}

/// Whether an `out=` of `cat` is as long as its pieces together, which comparing sizes cannot tell.
bool outputFitsPieces(const OpMeta& meta, const OpCall& call) {
  const OpMeta::Operand& out = meta.operands.back();
  if (meta.op->baseName != "cat" || !out.written || out.resized) return true;
  const c10::DimVector& sizes = out.layout.sizes;
  auto dim = static_cast<size_t>(c10::maybe_wrap_dim(call.arguments[1].toInt(), std::ssize(sizes)));
  return sizes[dim] == sumAlong(meta, sizes.size(), dim);
}

}  // namespace

std::optional<ShapeRule::Recipe> ShapeRule::inferRecipe(const Layout& layout, const OpMeta& sample,
                                                        const ShapePattern& pattern) {
  using Kind = Source::Kind;
  Recipe recipe;
  size_t rank = layout.sizes.size();
  for (size_t dim = 0; dim < rank; ++dim) {
    int64_t size = layout.sizes[dim];
    auto known = std::ranges::find(pattern.sizes, size);
    if (sample.op->baseName == "cat" && sumAlong(sample, rank, dim) == size) {
      recipe.sizes.push_back({Kind::Sum});
    } else if (size <= 1) {
      recipe.sizes.push_back({Kind::Literal, size});
    } else if (known != pattern.sizes.end()) {
      recipe.sizes.push_back({Kind::Size, known - pattern.sizes.begin()});
    } else {
      return std::nullopt;
    }
    auto source = std::ranges::find_if(sample.operands, [&](const OpMeta::Operand& operand) {
      return operand.layout.sizes.size() == rank && operand.layout.strides[dim] == layout.strides[dim];
    });
    if (layout.strides[dim] <= 1) {
      recipe.strides.push_back({Kind::Literal, layout.strides[dim]});
    } else if (std::optional<size_t> inner = innerDimension(layout, dim)) {
      recipe.strides.push_back({Kind::Inner, static_cast<int64_t>(*inner)});
    } else if (source != sample.operands.end()) {
      recipe.strides.push_back({Kind::Operand, source - sample.operands.begin()});
    } else {
      return std::nullopt;
    }
    recipe.order.push_back(dim);
  }
  std::ranges::sort(recipe.order, {}, [&](size_t dim) { return layout.strides[dim]; });
  return recipe;
}

std::optional<ShapeRule> ShapeRule::infer(const OpMeta& sample, const ShapePattern& pattern) {
  auto fillsItsStorage = [](const OpMeta::Result& result) {
    return result.offset == 0 && result.bytes == result.layout.span() * result.layout.itemSize();
  };
  if (!sample.deferrable || !std::ranges::all_of(sample.results, fillsItsStorage)) return std::nullopt;
  ShapeRule rule;
  rule.sample_ = sample;
  for (const Layout* layout : layoutsMadeBy(sample)) {
    std::optional<Recipe> recipe = inferRecipe(*layout, sample, pattern);
    if (!recipe) return std::nullopt;
    rule.recipes_.push_back(std::move(*recipe));
  }
  return rule;
}

bool ShapeRule::complete(OpMeta& meta, const ShapePattern& pattern) const {
  const Recipe* recipe = recipes_.data();
  for (Layout* layout : layoutsMadeBy(meta)) {
    int64_t bytes = layout->itemSize();
    for (size_t dim : recipe->order) {
      auto valueOf = [&](Source source) {
        switch (source.kind) {
          case Source::Kind::Literal: return source.value;
          case Source::Kind::Size: return pattern.sizes[source.value];
          case Source::Kind::Sum: return sumAlong(meta, layout->sizes.size(), dim);
          case Source::Kind::Inner: return layout->strides[source.value] * layout->sizes[source.value];
          case Source::Kind::Operand: break;
        }
        return meta.operands[source.value].layout.strides[dim];
      };
      layout->sizes[dim] = valueOf(recipe->sizes[dim]);
      if (c10::mul_overflows(bytes, std::max<int64_t>(layout->sizes[dim], 1), &bytes)) return false;
      layout->strides[dim] = valueOf(recipe->strides[dim]);
    }
    ++recipe;
  }
  for (OpMeta::Result& result : meta.results) result.bytes = result.layout.span() * result.layout.itemSize();
  return true;
}

bool ShapeRule::explains(const OpMeta& sample, const ShapePattern& pattern) const {
  OpMeta inferred = sample_;
  for (size_t i = 0; i < sample.operands.size(); ++i) inferred.operands[i].layout = sample.operands[i].layout;
  return sample.shapeClass == sample_.shapeClass && complete(inferred, pattern) && inferred.results == sample.results &&
         std::ranges::equal(inferred.operands, sample.operands, {}, &OpMeta::Operand::resized,
                            &OpMeta::Operand::resized);
}

std::unique_ptr<OpMeta> ShapeRule::apply(const OpCall& call, const ShapePattern& pattern) const {
  auto meta = std::make_unique<OpMeta>(sample_);
  meta->takeOperands(call);
  if (!complete(*meta, pattern) || !outputFitsPieces(*meta, call)) return nullptr;
  meta->finishLayouts(call.device);
  auto fits = [&](const Layout* layout) { return couldFit(layout->span() * layout->itemSize(), call.device); };
  return meta->deferrable && std::ranges::all_of(layoutsMadeBy(*meta), fits) ? std::move(meta) : nullptr;
}

}  // namespace bide
