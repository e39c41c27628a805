#include "codegen/plan/progress.h"

#include <cstdio>

#include "llvm/Support/Process.h"

namespace bide {
namespace {

/// About a second's work.
constexpr size_t kMinShown = 24;
constexpr const char* kWipeLine = "\r\033[K";

}  // namespace

Progress::Progress(size_t kernels, bool isWanted)
    : kernels_(kernels), shown_(isWanted && kernels >= kMinShown && llvm::sys::Process::StandardErrIsDisplayed()) {}

Progress::~Progress() {
  if (shown_) std::fputs(kWipeLine, stderr);
}

void Progress::advance() {
  std::scoped_lock lock(mutex_);
  if (shown_) std::fprintf(stderr, "%sbide: compiled %zu of %zu kernels", kWipeLine, ++done_, kernels_);
}

}  // namespace bide
