#include "tests/unit/codegen/graph_test.h"

#include <bit>
#include <cstdio>

namespace bide::test {
namespace {

Size operator*(const Size& a, const Size& b) {
  if (a.program.empty() && b.program.empty()) return a.constant * b.constant;
  Size product;
  for (const Size* factor : {&a, &b}) {
    if (factor->program.empty()) product.program.push_back({Size::Token::Kind::Constant, factor->constant});
    product.program.insert(product.program.end(), factor->program.begin(), factor->program.end());
  }
  product.program.push_back({Size::Token::Kind::Multiply});
  return product;
}

void expectPtxAssembles(const Trace& trace, Target target) {
  if (std::string_view(BIDE_PTXAS).empty() || !supportsCuda()) return;
  target.kind = Target::Kind::Cuda;
  for (const Plan::Step& step : compile(trace, target).steps) {
    const auto* launch = std::get_if<Plan::Launch>(&step.action);
    if (launch == nullptr) continue;
    FILE* ptxas = popen("'" BIDE_PTXAS "' -arch=sm_90 -O0 -o /dev/null -", "w");
    ASSERT_NE(ptxas, nullptr);
    std::fputs(launch->kernel->ptx.c_str(), ptxas);
    EXPECT_EQ(pclose(ptxas), 0) << launch->kernel->ptx;
  }
}

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

}  // namespace

View strided(View view, Shape sizes, Shape strides, Size offset) {
  return {view.buffer, view.dtype, std::move(sizes), std::move(strides), std::move(offset)};
}

View transposed(View matrix) {
  std::swap(matrix.sizes[0], matrix.sizes[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

View slice(View view, int dim, int64_t start, int64_t count, int64_t step) {
  view.offset.constant += start * view.strides[dim].constant;
  view.sizes[dim] = count;
  view.strides[dim].constant *= step;
  return view;
}

View GraphTest::fresh(const Shape& sizes, DType dtype) {
  View view{.buffer = static_cast<int>(trace.buffers.size()), .dtype = dtype, .sizes = sizes, .strides = sizes};
  Size elements = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) view.strides[dim] = std::exchange(elements, elements * sizes[dim]);
  trace.buffers.push_back({.dtype = dtype, .elements = elements});
  machine.slots.emplace_back();
  return view;
}

View GraphTest::input(const Shape& sizes, DType dtype, Values values) {
  View view = fresh(sizes, dtype);
  Trace::Buffer& buffer = trace.buffers.back();
  buffer.input = buffer.live = true;
  int64_t elements = buffer.elements.evaluate(machine.symbols);
  while (std::ssize(values) < elements) values.push_back(std::uniform_real_distribution<>(-2, 2)(random));
  machine.slots.back() = std::make_unique<Memory>(elements * bytesOf(dtype), target);
  machine.write(view, values);
  return view;
}

void GraphTest::record(const std::string& op, const std::vector<Arg>& args, const std::vector<View>& results) {
  using Kind = Argument::Kind;
  Trace::Node node{.op = op, .results = results, .firstScalar = static_cast<int>(trace.scalars.size())};
  for (const Arg& arg : args) {
    bool written = arg.name.ends_with('!');
    auto single =
        Overloaded{[&](const View& view) {
                     auto number = static_cast<int>(node.operands.size());
                     node.operands.push_back(view);
                     if (written) node.mutated.push_back(number);
                     trace.buffers[view.buffer].written |= written;
                     return Argument{.kind = Kind::Tensor, .integer = number};
                   },
                   [&](Scalar scalar) {
                     trace.scalars.push_back(DType::Float64);
                     machine.scalars.push_back(std::bit_cast<int64_t>(scalar.value));
                     return Argument{.kind = Kind::Scalar, .integer = std::ssize(trace.scalars) - 1 - node.firstScalar};
                   },
                   [](bool value) { return Argument{.kind = Kind::Bool, .integer = value ? 1 : 0}; },
                   [](int value) { return Argument{.kind = Kind::Int, .integer = value}; },
                   [](double value) { return Argument{.kind = Kind::Float, .real = value}; }};
    auto list = [&]<typename T>(const std::vector<T>& items) {
      Argument argument{.kind = Kind::List};
      for (const T& item : items) argument.items.push_back(single(item));
      return argument;
    };
    node.arguments.emplace_back(arg.name.substr(0, arg.name.find('!')),
                                std::visit(Overloaded{single, list}, arg.value));
  }
  for (const View& result : results) trace.buffers[result.buffer].written = true;
  trace.nodes.push_back(std::move(node));
}

View GraphTest::op(const std::string& name, const std::vector<Arg>& args, const Shape& sizes, DType dtype) {
  View result = fresh(sizes, dtype);
  record(name, args, {result});
  return result;
}

Size GraphTest::symbol(int64_t value) {
  machine.symbols.push_back(value);
  return Size::symbol(static_cast<int>(machine.symbols.size() - 1));
}

void GraphTest::run(const std::vector<View>& live) {
  for (const View& view : live) trace.buffers[view.buffer].live = true;
  plan = compile(trace, target);
  for (int slot = 0; const Trace::Buffer& buffer : trace.buffers) {
    if (buffer.input && buffer.written && buffer.live) EXPECT_EQ(plan.results[slot], slot) << "an update has moved";
    ++slot;
  }
  machine.run(plan, target);
  if (onGpu()) expectPtxAssembles(trace, target);
}

int GraphTest::launchesUsing(const View& input) const {
  auto names = [&](const Plan::Word& word) {
    return word.kind == Plan::Word::Kind::Slot && word.index == input.buffer;
  };
  return static_cast<int>(std::ranges::count_if(plan.steps, [&](const Plan::Step& step) {
    const auto* launch = std::get_if<Plan::Launch>(&step.action);
    return launch != nullptr && std::ranges::any_of(launch->words, names);
  }));
}

void GraphTest::reset() {
  trace = {};
  plan = {};
  machine = {};
}

Values GraphTest::read(View view) const {
  if (!plan.results.empty() && plan.results[view.buffer] >= 0) view.buffer = plan.results[view.buffer];
  return machine.read(view);
}

void GraphTest::expect(const View& view, const std::function<double(int64_t)>& expected, double tolerance) const {
  for (int64_t i = 0; double actual : read(view)) {
    double wanted = roundTo(view.dtype, expected(i));
    bool close = std::isfinite(wanted) && std::abs(actual - wanted) <= tolerance * std::max(1.0, std::abs(wanted));
    ASSERT_TRUE(close || actual == wanted || (std::isnan(actual) && std::isnan(wanted)))
        << "element " << i << " of buffer " << view.buffer << " is " << actual << " and not " << wanted;
    ++i;
  }
}

void GraphTest::expect(const View& view, const Values& expected, double tolerance) const {
  ASSERT_EQ(read(view).size(), expected.size());
  expect(view, [&](int64_t i) { return expected[i]; }, tolerance);
}

}  // namespace bide::test
