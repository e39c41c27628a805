#include "codegen/backend/simulator.h"

#include <ucontext.h>

#include <mutex>

#include "codegen/emitters/gpu/gpu_function.h"

namespace bide::simulator {
namespace {

constexpr size_t kStackBytes = size_t{128} << 10;

/// More than any GPU has.
constexpr size_t kSharedBytes = size_t{1} << 18;

struct Fiber {
  enum class State : uint8_t { Running, AtExchange, AtCondition, AtBarrier, Done };
  ucontext_t context{};
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  State state = State::Done;
  Offer offer{};
  llvm::function_ref<bool()> condition;
};

/// Shared memory is a global in simulated code, so one block runs at a time in the whole process.
struct Machine {
  std::mutex mutex;
  std::vector<Fiber> fibers;
  /// The offers of each warp's last exchange.
  std::vector<Offer> offers;
  char* shared = static_cast<char*>(std::aligned_alloc(kSharedBytes, kSharedBytes));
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
[[clang::disable_sanitizer_instrumentation]] void wait(Fiber::State state) {
  Machine& m = machine();
  Fiber& fiber = m.fibers[m.thread];
  fiber.state = state;
  m.waited |= state != Fiber::State::Done;
  swapcontext(&fiber.context, &m.scheduler);
}

int32_t block() { return machine().block; }
int32_t batch() { return machine().batch; }

int32_t barrier() {
  wait(Fiber::State::AtBarrier);
  return 0;
}

int32_t wordOfThread(int32_t word, int32_t inWarp) { return static_cast<int32_t>(exchange({word})[inWarp][0]); }
int32_t shuffle(int32_t word, int32_t distance) {
  return wordOfThread(word, static_cast<int32_t>(thread() % kWarpSize) ^ distance);
}

// Generated code lacks the type signature that UBSan looks for before a function. Its tensor maps start at address 0.
[[clang::no_sanitize("function")]] void callKernel() { machine().kernel->function(machine().words, 0, 0); }

[[clang::disable_sanitizer_instrumentation]] void runThread() {
  callKernel();
  wait(Fiber::State::Done);
}

void start(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&fiber.context, runThread, 0);
  fiber.state = Fiber::State::Running;
}

/// Wakes the fibers if all of them are in `state`.
bool releaseAll(std::span<Fiber> fibers, Fiber::State state) {
  if (!std::ranges::all_of(fibers, [&](const Fiber& fiber) { return fiber.state == state; })) return false;
  for (Fiber& fiber : fibers) fiber.state = Fiber::State::Running;
  return true;
}

/// Runs a warp as far as it gets alone, and says whether that was any way at all.
bool runWarp(int32_t first) {
  Machine& m = machine();
  std::span<Fiber> warp = std::span(m.fibers).subspan(first, kWarpSize);
  bool hasRun = false;
  while (true) {
    for (m.thread = first; m.thread < first + kWarpSize; ++m.thread) {
      Fiber& fiber = m.fibers[m.thread];
      if (fiber.state != Fiber::State::Running && (fiber.state != Fiber::State::AtCondition || !fiber.condition()))
        continue;
      swapcontext(&m.scheduler, &fiber.context);
      hasRun = true;
    }
    if (!releaseAll(warp, Fiber::State::AtExchange)) return hasRun;
    std::ranges::transform(warp, m.offers.begin() + first, &Fiber::offer);
  }
}

void runBlock(int32_t threads, bool backwards) {
  std::span<Fiber> fibers = std::span(machine().fibers).first(threads);
  for (Fiber& fiber : fibers) start(fiber);
  // What is read before it is written is then NaN.
  std::memset(machine().shared, -1, machine().kernel->sharedBytes);
  for (bool hasRun = true; hasRun;) {
    hasRun = releaseAll(fibers, Fiber::State::AtBarrier);
    for (int32_t i = 0; i < threads; i += kWarpSize)
      hasRun |= runWarp(backwards ? threads - static_cast<int32_t>(kWarpSize) - i : i);
  }
  if (!releaseAll(fibers, Fiber::State::Done))
    llvm::report_fatal_error("simulator: threads wait for others that never come");
}

}  // namespace

int32_t thread() { return machine().thread; }
char* sharedMemory() { return machine().shared; }
const compiler::Kernel& runningKernel() { return *machine().kernel; }
const int64_t* runningWords() { return machine().words; }

std::span<const Offer> exchange(const Offer& offer) {
  machine().fibers[thread()].offer = offer;
  wait(Fiber::State::AtExchange);
  return std::span(machine().offers).subspan(thread() / kWarpSize * kWarpSize, kWarpSize);
}

void waitUntil(llvm::function_ref<bool()> condition) {
  machine().fibers[thread()].condition = condition;
  if (!condition()) wait(Fiber::State::AtCondition);
}

EntryPoints entryPoints() {
  static const std::array<std::pair<std::string_view, void*>, 7> kEntryPoints{{
      {kThread, reinterpret_cast<void*>(thread)},
      {kBlock, reinterpret_cast<void*>(block)},
      {kBatch, reinterpret_cast<void*>(batch)},
      {kBarrier, reinterpret_cast<void*>(barrier)},
      {kShuffle, reinterpret_cast<void*>(shuffle)},
      {kWordOfThread, reinterpret_cast<void*>(wordOfThread)},
      {kShared, reinterpret_cast<void*>(sharedMemory)},
  }};
  return kEntryPoints;
}

}  // namespace bide::simulator

void bide::compiler::simulate(const Kernel& kernel, const int64_t* words, int64_t blocks, int count) {
  simulator::Machine& m = simulator::machine();
  std::scoped_lock lock(m.mutex);
  m.fibers.resize(std::max<size_t>(m.fibers.size(), kernel.threadsPerBlock));
  m.offers.resize(m.fibers.size());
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
