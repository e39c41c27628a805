// Seeded random graphs over aliasing views, compared with running their ops one by one.
#include "codegen/inspect.h"
#include "tests/unit/codegen/graph_test.h"

namespace bide::test {
namespace {

class RandomGraphs : public GraphTest {
 protected:
  int pick(int64_t count) { return static_cast<int>(random() % count); }

  /// Gives the reference its own memory for a new buffer.
  View mirrored(const View& view) {
    int64_t bytes = trace.buffers[view.buffer].elements.constant * bytesOf(view.dtype);
    reference.slots.push_back(std::make_unique<Memory>(bytes, target));
    if (trace.buffers[view.buffer].input) reference.write(view, read(view));
    return view;
  }

  View wholeNumbers(const Shape& sizes, DType dtype, int below) {
    Values values(sizes[0].constant * sizes.back().constant);
    for (double& value : values) value = pick(below);
    return mirrored(input(sizes, dtype, values));
  }

  /// A view of a recent tensor: as it is, reshaped, transposed or sliced.
  View anyView(int64_t rows, int64_t columns) {
    for (int attempt = 0; attempt < 30; ++attempt) {
      const View& base = tensors[tensors.size() - 1 - pick(std::min<int64_t>(std::ssize(tensors), 2 + attempt))];
      int64_t spare = trace.buffers[base.buffer].elements.constant - (rows * columns);
      if (spare < 0 || (spare > 0 && pick(4) != 0)) continue;
      int64_t gap = pick(2) * (spare / rows);
      if (pick(4) == 0) return strided(base, {rows, columns}, {1, rows}, pick(spare + 1));
      return strided(base, {rows, columns}, {columns + gap, 1}, pick(spare - (gap * (rows - 1)) + 1));
    }
    return tensors.emplace_back(wholeNumbers({rows, columns}, DType::Float64, 9));
  }

  void define(const std::string& name, const std::vector<Arg>& args, const Shape& sizes, const Values& values) {
    reference.write(tensors.emplace_back(mirrored(op(name, args, sizes, DType::Float64))), values);
  }

  void addBinary(const View& x, bool inPlace) {
    int form = pick(4);
    View y = anyView(form == 0 ? 1 : x.sizes[0].constant, form == 1 ? 1 : x.sizes[1].constant);
    Values a = reference.read(x);
    Values b =
        reference.read(strided(y, x.sizes, {form == 0 ? 0 : y.strides[0], form == 1 ? 0 : y.strides[1]}, y.offset));
    bool copy = inPlace && pick(3) == 0;
    for (size_t i = 0; i < a.size(); ++i) a[i] = copy ? b[i] : a[i] - b[i];
    if (!inPlace) return define("sub.Tensor", {{"self", x}, {"other", y}}, x.sizes, a);
    record(copy ? "copy_" : "sub_.Tensor", {{"self!", x}, {copy ? "src" : "other", y}});
    reference.write(x, a);
  }

  void addReduction(const View& x, int dim) {
    // Few enough sums that all values stay exact.
    bool sum = sums++ < 2;
    Shape sizes = x.sizes;
    sizes[dim] = 1;
    Values totals(sizes[1 - dim].constant, sum ? 0 : -INFINITY);
    for (int64_t i = 0; double value : reference.read(x)) {
      double& total = totals[dim == 0 ? i % x.sizes[1].constant : i / x.sizes[1].constant];
      total = sum ? total + value : std::max(total, value);
      ++i;
    }
    define(sum ? "sum.dim_IntList" : "amax", {{"self", x}, {"dim", std::vector{dim}}}, sizes, totals);
  }

  void addIndexing(const View& x, bool scatter) {
    int64_t rows = x.sizes[0].constant, columns = x.sizes[1].constant;
    View index = wholeNumbers({rows}, DType::Int64, static_cast<int>(rows));
    View source = scatter ? anyView(rows, columns) : x;
    Values chosen = read(index), from = reference.read(source), to = reference.read(x);
    for (int64_t i = 0; i < rows * columns; ++i) {
      int64_t other = (static_cast<int64_t>(chosen[i / columns]) * columns) + (i % columns);
      to[scatter ? other : i] = scatter ? to[other] + from[i] : from[other];
    }
    if (!scatter) return define("index_select", {{"self", x}, {"dim", 0}, {"index", index}}, x.sizes, to);
    record("index_add_", {{"self!", x}, {"dim", 0}, {"index", index}, {"source", source}, {"alpha", 1}});
    reference.write(x, to);
  }

  void addOp(const View& x) {
    switch (int kind = pick(12)) {
      case 0:
      case 1:
      case 2: return addReduction(x, kind == 0 ? 0 : 1);
      case 3: return addIndexing(x, pick(2) == 0);
      case 4: return define(pick(2) == 0 ? "clone" : "eager_clone", {{"self", x}}, x.sizes, reference.read(x));
      case 5: record("eager_negate_", {{"self!", x}}); return negate(reference, x);
      default: return addBinary(x, kind < 9);
    }
  }

  static void negate(Interpreter& memory, const View& x) {
    Values values = memory.read(x);
    for (double& value : values) value = -value;
    memory.write(x, values);
  }

  Interpreter reference;
  std::vector<View> tensors;
  int sums = 0;
};

TEST_P(RandomGraphs, MatchOpByOp) {
  const std::vector<std::pair<int, int>> shapes{{6, 6}, {5, 40}, {33, 17}, {16, 16}, {7, 131}, {300, 9}};
  for (int seed = 0; seed < (onGpu() ? 30 : 80) && !HasFailure(); ++seed) {
    reset();
    reference = {};
    sums = 0;
    random.seed(seed);
    auto [rows, columns] = shapes[pick(std::ssize(shapes))];
    tensors = {wholeNumbers({rows, columns}, DType::Float64, 9)};
    for (int i = 0; i < 2; ++i) tensors.push_back(wholeNumbers({rows + (i * pick(3)), columns}, DType::Float64, 9));
    for (int ops = 3 + pick(12); ops > 0; --ops) {
      int form = pick(10);
      addOp(form == 0 ? anyView(columns, rows) : anyView(form == 1 ? 1 : rows, form == 2 ? 1 : columns));
    }
    for (Trace::Buffer& buffer : trace.buffers) buffer.live = pick(2) == 0;
    machine.call = [&](const Plan::Call& call) {
      if (call.results.empty()) return negate(machine, call.operands[0]);
      machine.write(call.results[0], machine.read(call.operands[0]));
    };
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    run({tensors.back()});
    for (const View& tensor : tensors) {
      if (trace.buffers[tensor.buffer].live) expect(tensor, reference.read(tensor));
    }
  }
  EXPECT_FALSE(HasFailure()) << print(trace);
}

BIDE_ON_EACH_TARGET(RandomGraphs);

}  // namespace
}  // namespace bide::test
