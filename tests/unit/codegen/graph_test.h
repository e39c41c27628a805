// A fixture that records a Trace by hand, and runs it on the CPU or on the simulated GPU.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "tests/unit/codegen/interpreter.h"

namespace bide::test {

using Shape = std::vector<Size>;
using Values = std::vector<double>;

/// A number that comes with each run.
struct Scalar {
  double value;
};

/// An argument of an op. One whose name ends in "!" is written.
struct Arg {
  std::string name;
  std::variant<View, std::vector<View>, Scalar, bool, int, double, std::vector<int>> value;
};

View strided(View view, Shape sizes, Shape strides, Size offset = 0);
View transposed(View matrix);
/// `count` positions of `dim` from `start` on, `step` apart.
View slice(View view, int dim, int64_t start, int64_t count, int64_t step = 1);

class GraphTest : public testing::TestWithParam<Target::Kind> {
 protected:
  /// A contiguous tensor that exists before the graph. Without `values`, it has random ones in (-2, 2).
  View input(const Shape& sizes, DType dtype = DType::Float32, Values values = {});
  /// A contiguous tensor that the graph makes, and that nothing reads afterwards unless `run` is given it.
  View fresh(const Shape& sizes, DType dtype = DType::Float32);
  void record(const std::string& op, const std::vector<Arg>& args, const std::vector<View>& results = {});
  View op(const std::string& name, const std::vector<Arg>& args, const Shape& sizes, DType dtype = DType::Float32);
  Size symbol(int64_t value);

  /// Compiles and executes the graph. For the GPU, also checks that ptxas accepts its kernels.
  void run(const std::vector<View>& live = {});
  /// Forgets the graph, to start another.
  void reset();
  /// The current contents, before or after `run`.
  Values read(View view) const;
  /// Compares each element with `expected` of its row-major position.
  void expect(const View& view, const std::function<double(int64_t)>& expected, double tolerance = 0) const;
  void expect(const View& view, const Values& expected, double tolerance = 0) const;
  bool onGpu() const { return GetParam() != Target::Kind::Cpu; }
  template <typename Action>
  int count() const {
    return std::ranges::count_if(plan.steps,
                                 [](const Plan::Step& step) { return std::holds_alternative<Action>(step.action); });
  }
  int launches() const { return count<Plan::Launch>(); }
  int launchesUsing(const View& input) const;
  int copies() const { return count<Plan::Copy>(); }

  Trace trace;
  Plan plan;
  Interpreter machine;
  /// A small GPU, so that small tensors reach the schedules for large ones.
  Target target{.kind = GetParam(), .smCount = 4};
  std::mt19937 random{1};
};

#define BIDE_ON_EACH_TARGET(name)                                                                 \
  INSTANTIATE_TEST_SUITE_P(On, name, testing::Values(Target::Kind::Cpu, Target::Kind::Simulator), \
                           [](const auto& info) { return info.param == Target::Kind::Cpu ? "Cpu" : "Gpu"; })

}  // namespace bide::test
