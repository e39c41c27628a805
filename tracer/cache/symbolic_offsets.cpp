#include "tracer/cache/symbolic_offsets.h"

#include <absl/container/flat_hash_map.h>

#include <numeric>

namespace bide {
namespace {

/// Knowing that an offset is a multiple of more than this many elements gains nothing.
constexpr int64_t kMaxFactor = 16;
/// After this many, offsets are no longer expected to keep moving together, except within an op.
constexpr int kOptimisticGeneralizations = 2;
/// Among the many rows that a shuffled batch is stacked from, some move together, or by even steps, by mere chance.
constexpr size_t kMaxOptimisticOperands = 4;

}  // namespace

SymbolicOffsets::SymbolicOffsets(const Graph& graph) {
  for (const Graph::Operand& operand : graph.operands) offsets_.push_back({operand.offset, operand.offset});
}

bool SymbolicOffsets::follows(size_t operand, int64_t offset, std::vector<int64_t>& symbols) const {
  int64_t rest = offset - offsets_[operand].base;
  if (int symbol = offsets_[operand].symbol; symbol >= 0 && rest >= 0) {
    if (symbols[symbol] < 0) symbols[symbol] = rest / factors_[symbol];
    rest -= symbols[symbol] * factors_[symbol];
  }
  return rest == 0;
}

std::optional<std::vector<int64_t>> SymbolicOffsets::match(const Graph& graph) const {
  std::vector<int64_t> symbols(factors_.size(), -1);
  for (size_t i = 0; i < offsets_.size(); ++i) {
    if (!follows(i, graph.operands[i].offset, symbols)) return std::nullopt;
  }
  return symbols;
}

void SymbolicOffsets::generalize(const Graph& graph) {
  bool optimistic = ++generalizations_ <= kOptimisticGeneralizations;
  absl::flat_hash_map<std::tuple<int, int, int64_t, int, int64_t>, int> symbols;
  std::vector<int64_t> factors;
  std::vector<int64_t> lowest;
  for (const Graph::Node& node : graph.nodes) {
    bool isWide = graph.operandsOf(node).size() > kMaxOptimisticOperands && node.meta().op->baseName == "cat";
    size_t firstNew = factors.size();
    for (size_t i = node.firstOperand; i < node.firstOperand + graph.operandsOf(node).size(); ++i) {
      auto [buffer, now] = graph.operands[i];
      Offset& offset = offsets_[i];
      int64_t move = now - std::exchange(offset.sample, now);
      if (offset.symbol < 0 && move == 0) continue;
      std::tuple group{buffer, offset.symbol, move, optimistic ? 0 : node.firstOperand, optimistic ? 0 : now};
      if (isWide) group = {-1, 0, 0, 0, i};
      auto [entry, isNew] = symbols.try_emplace(group, static_cast<int>(factors.size()));
      if (isNew) {
        factors.push_back(std::gcd(offset.symbol < 0 ? kMaxFactor : factors_[offset.symbol], move));
        lowest.push_back(now);
      }
      offset.symbol = entry->second;
      lowest[offset.symbol] = std::min(lowest[offset.symbol], now);
    }
    if (!isWide) continue;
    std::span<int64_t> own = std::span(factors).subspan(firstNew);
    std::ranges::fill(own, std::reduce(own.begin(), own.end(), kMaxFactor, std::gcd<int64_t, int64_t>));
  }
  factors_ = std::move(factors);
  for (Offset& offset : offsets_) {
    if (offset.symbol >= 0)
      offset.base = offset.sample - (lowest[offset.symbol] / factors_[offset.symbol] * factors_[offset.symbol]);
  }
}

std::vector<int64_t> SymbolicOffsets::sample() const {
  std::vector<int64_t> values;
  values.reserve(offsets_.size());
  for (const Offset& offset : offsets_) values.push_back(offset.sample);
  return values;
}

compiler::Size SymbolicOffsets::of(size_t operand) const {
  using Kind = compiler::Size::Token::Kind;
  const Offset& offset = offsets_[operand];
  if (offset.symbol < 0) return offset.base;
  compiler::Size size = compiler::Size::symbol(offset.symbol, factors_[offset.symbol]);
  size.program.insert(size.program.end(), {{Kind::Constant, offset.base}, {Kind::Add}});
  return size;
}

void SymbolicOffsets::appendTo(std::vector<int64_t>& key) const {
  for (const Offset& offset : offsets_) key.insert(key.end(), {offset.base, offset.symbol});
  key.insert(key.end(), factors_.begin(), factors_.end());
}

}  // namespace bide
