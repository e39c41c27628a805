// Programs of one kernel: their code for a GPU, and the guard bytes of BIDE_GUARD.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include "runtime/guarded_copy.h"
#include "runtime/run.h"

namespace bide {
namespace {

using compiler::DType;

constexpr int64_t kElements = 64;

std::shared_ptr<Program> negation(const compiler::Target& target = {}) {
  auto whole = [](int buffer) { return compiler::View{.buffer = buffer, .sizes = {kElements}, .strides = {1}}; };
  compiler::Trace trace{.buffers = {{.dtype = DType::Float32, .elements = kElements, .input = true, .live = true},
                                    {.dtype = DType::Float32, .elements = kElements, .written = true, .live = true}},
                        .nodes = {{.op = "neg",
                                   .arguments = {{"self", {.kind = compiler::Argument::Kind::Tensor}}},
                                   .operands = {whole(0)},
                                   .results = {whole(1)}}}};
  auto op = std::make_shared<const EagerOp>(EagerOp{c10::Dispatcher::singleton().findSchemaOrThrow("aten::neg", "")});
  return std::make_shared<Program>(trace, compiler::compile(trace, target), std::span(&op, 1), target, c10::kCPU);
}

float lastResultOf(const std::shared_ptr<Program>& program) {
  std::vector<float> input(kElements, 3);
  bide::Run run(program);
  run.guardBuffers();
  run.bind(0, input.data());
  run.advance(program->plan.steps.size(), c10::Stream(c10::Stream::DEFAULT, c10::kCPU));
  return static_cast<float*>(run.takeResult(1).get())[kElements - 1];
}

TEST(Program, HasCubinsFromThePtxasThatComesWithPyTorch) {
  if (!compiler::supportsCuda() || dlopen("libtorch_cuda.so", RTLD_LAZY) == nullptr) GTEST_SKIP() << "needs CUDA";
  std::shared_ptr<Program> program = negation({.kind = compiler::Target::Kind::Cuda, .ptxas = gpu::findPtxas()});
  const compiler::Kernel& kernel = *std::get<compiler::Plan::Launch>(program->plan.steps.at(0).action).kernel;
  EXPECT_NE(kernel.cubin.find(".text." + kernel.name), std::string::npos);
}

TEST(Guard, LetsASoundKernelPass) { EXPECT_EQ(lastResultOf(negation()), -3); }

TEST(Guard, NamesTheKernelThatOverruns) {
  std::shared_ptr<Program> program = negation();
  compiler::Plan& plan = program->plan;
  plan.slotBytes[plan.results[1]] = (kElements - 1) * 4;
  std::string kernel = std::get<compiler::Plan::Launch>(plan.steps.at(0).action).kernel->name;
  try {
    lastResultOf(program);
    FAIL() << "the overrun went unnoticed";
  } catch (const Overrun& error) {
    EXPECT_EQ(error.what(), "bide: the kernel " + kernel + " wrote past the end of a buffer of 252 bytes");
  }
}

}  // namespace
}  // namespace bide
