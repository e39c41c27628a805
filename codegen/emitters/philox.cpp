// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), with cuRAND's counter layout.
#include "codegen/emitters/element_emitter.h"

using namespace mlir;

namespace bide {
namespace {

using Words = std::array<Value, 4>;

constexpr int kRounds = 10;
constexpr std::array<int64_t, 2> kMultipliers{0xD2511F53, 0xCD9E8D57};
constexpr std::array<int64_t, 2> kKeySteps{0x9E3779B9, 0xBB67AE85};

Words draw(VectorBuilder& lanes, Value seed, Value counter, Value subsequence) {
  ImplicitLocOpBuilder& builder = lanes.builder();
  Type i32 = builder.getI32Type();
  Type i64 = builder.getI64Type();
  auto halves = [&](Value wide) {
    return std::array{lanes.resize(wide, i32),
                      lanes.resize(lanes.apply<arith::ShRUIOp>(wide, lanes.constant(i64, 32)), i32)};
  };
  auto multiply = [&](Value word, int64_t factor) {
    return halves(lanes.apply<arith::MulIOp>(arith::ExtUIOp::create(builder, lanes.shaped(i64, word), word),
                                             lanes.constant(i64, factor)));
  };
  auto mix = [&](Value a, Value b, Value c) { return lanes.apply<arith::XOrIOp>(lanes.apply<arith::XOrIOp>(a, b), c); };
  std::array key = halves(seed);
  std::array low = halves(counter);
  std::array high = halves(subsequence);
  Words state{low[0], low[1], high[0], high[1]};
  for (int round = 0; round < kRounds; ++round) {
    std::array first = multiply(state[0], kMultipliers[0]);
    std::array second = multiply(state[2], kMultipliers[1]);
    state = {mix(second[1], state[1], key[0]), second[0], mix(first[1], state[3], key[1]), first[0]};
    for (auto [word, step] : llvm::zip(key, kKeySteps))
      word = lanes.apply<arith::AddIOp>(word, lanes.constant(i32, step));
  }
  return state;
}

}  // namespace

Value emitPhilox(VectorBuilder& lanes, Value seed, Value offset, ExprRange stream) {
  Type i64 = lanes.builder().getI64Type();
  // PyTorch keeps offsets at multiples of the four words of a draw.
  Value start = lanes.apply<arith::ShRUIOp>(offset, lanes.constant(i64, 2));
  // Neighbouring lanes mostly take different words of one draw.
  SmallVector<std::pair<Exprs, Words>> draws;
  return lanes.assemble([&](int64_t lane) {
    auto value = [&](const Expr& expr) { return lanes.resize(lanes.extract(lanes.index(expr), lane), i64); };
    Exprs which{lanes.atLane(stream[0], lane), lanes.atLane(stream[1], lane)};
    if (draws.empty() || draws.back().first != which ||
        llvm::any_of(which, [&](const Expr& e) { return lanes.varies(e); })) {
      Value counter = lanes.apply<arith::AddIOp>(start, value(which[1]));
      draws.emplace_back(which, draw(lanes, seed, counter, value(which[0])));
    }
    const Words& words = draws.back().second;
    Expr word = lanes.atLane(stream[2], lane);
    if (word.isConstant()) return words.at(word.constantPart());
    Value chosen = words[0];
    for (int64_t i = 1; i < 4; ++i) {
      chosen = lanes.select(lanes.compare(arith::CmpIPredicate::eq, value(word), lanes.constant(i64, i)), words.at(i),
                            chosen);
    }
    return chosen;
  });
}

}  // namespace bide
