#include "runtime/assembler.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

namespace bide {
namespace {

constexpr const char* kPtx = ".version 8.1\n.target sm_80\n.address_size 64\n.visible .entry nothing() { ret; }\n";

class AssemblerTest : public testing::Test {
  void SetUp() override {
    if (dlopen("libtorch_cuda.so", RTLD_LAZY) == nullptr) GTEST_SKIP() << "needs PyTorch for CUDA";
  }
};

TEST_F(AssemblerTest, MakesACubin) {
  std::string cubin = gpu::assemble(kPtx, 90);
  EXPECT_TRUE(cubin.starts_with("\177ELF"));
  EXPECT_NE(cubin.find(".text.nothing"), std::string::npos);
}

TEST_F(AssemblerTest, LeavesAnUnknownGpuToTheDriver) { EXPECT_EQ(gpu::assemble(kPtx, 9999), ""); }

}  // namespace
}  // namespace bide
