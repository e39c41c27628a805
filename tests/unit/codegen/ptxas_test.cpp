#include "codegen/backend/ptxas.h"

#include <gtest/gtest.h>

namespace bide {
namespace {

constexpr const char* kPtx = ".version 8.1\n.target sm_80\n.address_size 64\n.visible .entry nothing() { ret; }\n";

TEST(Ptxas, MakesACubin) {
  compiler::Target target{.ptxas = BIDE_PTXAS};
  if (target.ptxas.empty()) GTEST_SKIP() << "needs the CUDA toolkit";
  std::string cubin = assemble(kPtx, target);
  EXPECT_TRUE(cubin.starts_with("\177ELF"));
  EXPECT_NE(cubin.find(".text.nothing"), std::string::npos);
}

TEST(Ptxas, SaysItsVersion) {
  EXPECT_EQ(assemblerVersion({.ptxas = "/no/such/program"}), "");
  compiler::Target target{.ptxas = BIDE_PTXAS};
  if (target.ptxas.empty()) GTEST_SKIP() << "needs the CUDA toolkit";
  EXPECT_NE(assemblerVersion(target).find("release"), std::string::npos);
}

TEST(Ptxas, LeavesTheRestToTheDriver) {
  EXPECT_EQ(assemble(kPtx, {.architecture = 9999, .ptxas = BIDE_PTXAS}), "");
  EXPECT_EQ(assemble(kPtx, {.ptxas = "/no/such/program"}), "");
  EXPECT_EQ(assemble(kPtx, {}), "");
}

}  // namespace
}  // namespace bide
