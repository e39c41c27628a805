#include "codegen/backend/simulator.h"

#include <ucontext.h>

#include <mutex>

#include "codegen/emitters/gpu/gpu_schedule.h"
#include "codegen/interface.h"

namespace bide::simulator {
namespace {

constexpr size_t kStackBytes = size_t{128} << 10;

struct Fiber {
  enum class State : uint8_t { Running, AtShuffle, AtBarrier, Done };
  ucontext_t context{};
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  State state = State::Done;
  int32_t offered = 0;
  int32_t distance = 0;
  int32_t received = 0;
};

/// Shared memory is a global in simulated code, so one block runs at a time in the whole process.
struct Machine {
  std::mutex mutex;
  std::vector<Fiber> fibers;
  ucontext_t scheduler{};
  const compiler::Kernel* kernel = nullptr;
  const int64_t* words = nullptr;
  int32_t thread = 0;
  int32_t block = 0;
  int32_t batch = 0;
  bool waited = false;
};

Machine& machine() {
  static Machine instance;
  return instance;
}

// A fiber ends in this and in `runThread` without returning, which would overflow ThreadSanitizer's call stack.
[[clang::disable_sanitizer_instrumentation]] Fiber& wait(Fiber::State state) {
  Machine& m = machine();
  Fiber& fiber = m.fibers[m.thread];
  fiber.state = state;
  m.waited |= state != Fiber::State::Done;
  swapcontext(&fiber.context, &m.scheduler);
  return fiber;
}

int32_t thread() { return machine().thread; }
int32_t block() { return machine().block; }
int32_t batch() { return machine().batch; }
int32_t barrier() { return wait(Fiber::State::AtBarrier).received; }

int32_t shuffle(int32_t value, int32_t distance) {
  Fiber& fiber = machine().fibers[thread()];
  fiber.offered = value;
  fiber.distance = distance;
  return wait(Fiber::State::AtShuffle).received;
}

// Generated code lacks the type signature that UBSan looks for before a function.
[[clang::no_sanitize("function")]] void callKernel() { machine().kernel->function(machine().words, 0, 0); }

[[clang::disable_sanitizer_instrumentation]] void runThread() {
  callKernel();
  wait(Fiber::State::Done);
}

void start(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&fiber.context, runThread, 0);
}

Fiber::State resume(int32_t number) {
  Machine& m = machine();
  m.thread = number;
  swapcontext(&m.scheduler, &m.fibers[number].context);
  return m.fibers[number].state;
}

/// Runs a warp up to the next barrier, or to its end.
Fiber::State runWarp(int32_t first) {
  std::span<Fiber> warp = std::span(machine().fibers).subspan(first, kWarpSize);
  while (true) {
    for (int32_t lane = 0; lane < kWarpSize; ++lane) {
      if (resume(first + lane) != warp[0].state)
        llvm::report_fatal_error("simulator: the threads of a warp wait at different places");
    }
    if (warp[0].state != Fiber::State::AtShuffle) return warp[0].state;
    for (auto [lane, fiber] : llvm::enumerate(warp)) fiber.received = warp[lane ^ fiber.distance].offered;
  }
}

void runBlock(int32_t threads, bool backwards) {
  for (int32_t number = 0; number < threads; ++number) start(machine().fibers[number]);
  for (auto state = Fiber::State::Running; state != Fiber::State::Done;) {
    for (int32_t i = 0; i < threads; i += kWarpSize) {
      Fiber::State reached = runWarp(backwards ? threads - static_cast<int32_t>(kWarpSize) - i : i);
      if (i > 0 && reached != state) llvm::report_fatal_error("simulator: a barrier is not reached by every warp");
      state = reached;
    }
  }
}

}  // namespace

std::span<const std::pair<std::string_view, void*>> entryPoints() {
  static const std::array<std::pair<std::string_view, void*>, 5> kEntryPoints{{
      {kThread, reinterpret_cast<void*>(thread)},
      {kBlock, reinterpret_cast<void*>(block)},
      {kBatch, reinterpret_cast<void*>(batch)},
      {kBarrier, reinterpret_cast<void*>(barrier)},
      {kShuffle, reinterpret_cast<void*>(shuffle)},
  }};
  return kEntryPoints;
}

}  // namespace bide::simulator

void bide::compiler::simulate(const Kernel& kernel, const int64_t* words, int64_t blocks, int count) {
  simulator::Machine& m = simulator::machine();
  std::scoped_lock lock(m.mutex);
  m.fibers.resize(std::max<size_t>(m.fibers.size(), kernel.threadsPerBlock));
  m.kernel = &kernel;
  m.words = words;
  m.waited = false;
  bool first = true;
  for (m.batch = 0; m.batch < count; ++m.batch) {
    for (m.block = 0; m.block < blocks; ++m.block) {
      // A kernel whose first block never waited has no barriers, and its threads need no fibers.
      if (std::exchange(first, false) || m.waited) {
        simulator::runBlock(kernel.threadsPerBlock, m.block % 2 == 1);
      } else {
        for (m.thread = 0; m.thread < kernel.threadsPerBlock; ++m.thread) simulator::callKernel();
      }
    }
  }
}
