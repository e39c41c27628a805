#include "tracer/graph/guard_page.h"

#include <c10/util/Exception.h>
#include <sys/mman.h>
#include <unistd.h>

#include <sys/resource.h>
#include <algorithm>
#include <csignal>
#include <string_view>

#include "tracer/support/frontend.h"

namespace bide {
namespace {

constexpr size_t kMaxRange = size_t{64} << 30;
constexpr size_t kMinRange = size_t{1} << 20;
constexpr std::string_view kMessage =
    "bide: the memory of a tensor was read while ops that write it were still pending. Code that keeps a raw pointer, "
    "or reads const_data_ptr() outside any registered op, belongs in `with bide.eager():`.\n";

struct Range {
  char* start = nullptr;
  size_t bytes = kMaxRange;
  struct sigaction previous{};
};

constinit Range range;

/// None of this is safe in a signal handler, but the process is ending. The alarm ends it if the GIL does not come.
void nameLine() {
  constexpr unsigned kSeconds = 3;
  std::ignore = std::signal(SIGALRM, SIG_DFL);
  alarm(kSeconds);
  SourceLine line = frontend().currentLine();
  // A worker of a pool has none, but the thread that it works for is about to fault too.
  if (line.file == nullptr) return static_cast<void>(sleep(1));
  std::string text = "bide: the read was at " + line.str() + "\n";
  std::ignore = write(STDERR_FILENO, text.data(), text.size());
}

void onFault(int signal, siginfo_t* info, void* context) {
  auto* address = static_cast<char*>(info->si_addr);
  if (address >= range.start && address < range.start + range.bytes) {
    std::ignore = write(STDERR_FILENO, kMessage.data(), kMessage.size());
    nameLine();
  }
  if ((range.previous.sa_flags & SA_SIGINFO) != 0) return range.previous.sa_sigaction(signal, info, context);
  // The signal comes again once this handler returns, and then meets the earlier one.
  sigaction(signal, &range.previous, nullptr);
  std::ignore = raise(signal);
}

void* reserve() {
  // Under a limit on address space, the range must leave the program its room.
  constexpr size_t kShareDivisor = 128;
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0)
    range.bytes = std::clamp<size_t>(limit.rlim_cur / kShareDivisor, kMinRange, kMaxRange);
  for (; range.bytes >= kMinRange; range.bytes /= 4) {
    void* start = mmap(nullptr, range.bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) continue;
    range.start = static_cast<char*>(start);
    struct sigaction action{};
    action.sa_sigaction = onFault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &action, &range.previous);
    return start;
  }
  TORCH_CHECK(false, "bide: out of address space");
}

}  // namespace

void* pendingAddress() {
  static void* const kAddress = reserve();
  return kAddress;
}

}  // namespace bide
