#include "runtime/run.h"

#include <ATen/core/CachingHostAllocator.h>
#include <torch/csrc/stable/c/shim.h>

#include <c10/util/ScopeExit.h>

#include "runtime/base/memory.h"
#include "runtime/base/simulated_streams.h"
#include "runtime/cuda/cublaslt.h"
#include "runtime/guarded_copy.h"

namespace bide {

using compiler::Plan;

namespace {

Layout layoutOf(const compiler::View& view, std::span<const int64_t> symbols) {
  Layout layout{.dtype = toTorchType(view.dtype)};
  for (const compiler::Size& size : view.sizes) layout.sizes.push_back(size.evaluate(symbols));
  for (const compiler::Size& stride : view.strides) layout.strides.push_back(stride.evaluate(symbols));
  return layout;
}

struct HostLaunch {
  const compiler::Kernel& kernel;
  const int64_t* words;
};

// Generated code lacks the type signature that UBSan looks for before a function.
[[clang::no_sanitize("function")]] void runTasks(int64_t first, int64_t end, void* launch) {
  auto [kernel, words] = *static_cast<HostLaunch*>(launch);
  kernel.function(words, first, end);
}

void runOnHost(HostLaunch launch, int64_t tasks) {
  if (launch.kernel.grain == 0 || tasks <= launch.kernel.grain) return runTasks(0, tasks, &launch);
  TORCH_CHECK(torch_parallel_for(0, tasks, launch.kernel.grain, runTasks, &launch) == 0,
              "bide: PyTorch's thread pool failed");
}

}  // namespace

ErrorFlags::ErrorFlags(c10::Device device, size_t checks) {
  if (checks == 0) return;
  size_t bytes = checks + 1;
  memory_ = (device.is_cuda() ? at::getHostAllocator(c10::kCUDA) : allocatorFor(c10::kCPU))->allocate(bytes);
  std::memset(memory_.get(), 0, bytes);
}

void ErrorFlags::noteLaunched(c10::Stream stream) {
  isUnderWay_ = true;
  if (stream.device_type() != c10::kCPU) launched_.emplace(stream.device_type()).record(stream);
}

void ErrorFlags::await() {
  isUnderWay_ = false;
  if (launched_) std::exchange(launched_, std::nullopt)->synchronize();
}

Run::Run(std::shared_ptr<const Program> program)
    : program_(std::move(program)),
      addresses_(program_->plan.slotBytes.size()),
      owned_(addresses_.size()),
      heldBytes_(addresses_.size()),
      scalars_(program_->scalarCount),
      flags_(program_->device, program_->plan.checks.size()) {}

void Run::own(int slot, c10::DataPtr memory, int64_t bytes) {
  addresses_[slot] = memory.get();
  owned_[slot] = std::move(memory);
  totalHeldBytes_ += bytes - std::exchange(heldBytes_[slot], bytes);
  if (totalHeldBytes_ > mostPlannedBytes()) mostPlannedBytes() = totalHeldBytes_;
}

void Run::release(int slot) {
  owned_[slot].clear();
  totalHeldBytes_ -= std::exchange(heldBytes_[slot], 0);
}

void Run::donate(int slot, c10::DataPtr memory) { owned_[slot] = std::move(memory); }

void Run::advance(size_t end, c10::Stream stream) {
  std::optional<gpu::Queue> queue;
  if (program_->device.is_cuda()) queue.emplace(stream);
  c10::Allocator* allocator = allocatorFor(program_->device.type());
  for (; next_ < end; next_.store(next_ + 1, std::memory_order_release)) {
    const Plan::Step& step = program_->plan.steps[next_];
    CheckSchedule::Step checks = program_->checks.steps[next_];
    if (checks.awaits) flags_.await();
    // On the CPU every check is known at once.
    if ((checks.awaits || (checks.writesInput && !program_->target.isGpu())) && flags_.any()) throw BadIndex();
    if (program_->target.kind == compiler::Target::Kind::Simulator) simulated::beginLaunch(stream.id());
    for (int slot : step.allocate) {
      int64_t bytes = bytesOf(slot);
      own(slot, allocator->allocate(bytes), bytes);
    }
    if (const auto* kernel = std::get_if<Plan::Launch>(&step.action)) {
      guarded_ ? launchGuarded(*kernel, queue) : launch(*kernel, queue);
    } else if (const auto* eager = std::get_if<Plan::Call>(&step.action)) {
      call(*eager, queue);
    } else if (auto [from, to] = std::get<Plan::Copy>(step.action); queue) {
      queue->copy(addresses_[to], addresses_[from], bytesOf(to));
    } else if (bytesOf(to) != 0) {
      std::memcpy(addresses_[to], addresses_[from], bytesOf(to));
    }
    if (checks.isAwaited) flags_.noteLaunched(stream);
    for (int slot : step.release) release(slot);
  }
}

int64_t Run::valueOf(const Plan::Word& word) const {
  switch (word.kind) {
    case Plan::Word::Kind::Slot: return reinterpret_cast<int64_t>(addresses_[word.index]) + word.value;
    case Plan::Word::Kind::Scalar: return scalars_[word.index];
    case Plan::Word::Kind::Symbol: return symbols_[word.index];
    case Plan::Word::Kind::ErrorFlags: return reinterpret_cast<int64_t>(flags_.data());
    case Plan::Word::Kind::ErrorCode: break;
  }
  return word.index + 1;
}

void Run::launch(const Plan::Launch& launch, const std::optional<gpu::Queue>& queue) {
  const compiler::Kernel& kernel = *launch.kernel;
  words_.resize(launch.words.size() / launch.count * kernel.batch);
  for (size_t i = 0; i < launch.words.size(); ++i) words_[i] = valueOf(launch.words[i]);
  int64_t tasks = kernel.tasks.evaluate(symbols_);
  if (tasks == 0) return;
  count(Metric::KernelLaunches);
  RECORD_FUNCTION(kernel.name, c10::ArrayRef<const c10::IValue>());
  if (queue) {
    queue->launch(*program_->functions[next_], tasks, launch.count, kernel.threadsPerBlock, words_.data());
  } else if (program_->target.isGpu()) {
    compiler::simulate(kernel, words_.data(), tasks, launch.count);
  } else {
    runOnHost({kernel, words_.data()}, tasks);
  }
}

void Run::launchGuarded(const Plan::Launch& launch, const std::optional<gpu::Queue>& queue) {
  std::map<int, GuardedCopy> copies;
  auto restore = c10::make_scope_exit([&] {
    for (auto& [slot, copy] : copies) addresses_[slot] = copy.original();
  });
  for (const Plan::Word& word : launch.words) {
    if (word.kind != Plan::Word::Kind::Slot) continue;
    auto copy = copies.try_emplace(word.index, addresses_[word.index], bytesOf(word.index), program_->device).first;
    addresses_[word.index] = copy->second.address();
  }
  this->launch(launch, queue);
  for (auto& [slot, copy] : copies) copy.check(launch.kernel->name);
  for (int slot : program_->plan.steps[next_].writes) {
    if (auto copy = copies.find(slot); copy != copies.end()) copy->second.copyBack();
  }
}

void Run::call(const Plan::Call& call, const std::optional<gpu::Queue>& queue) {
  const Program::Node& node = program_->nodes[call.node];
  const EagerOp& op = ops_.empty() ? *node.op : *ops_[call.node];
  count(*op.counter);
  if (node.isMatmul) {
    RECORD_FUNCTION("bide::matmul", c10::ArrayRef<const c10::IValue>());
    int slot = call.results[0].buffer;
    if (c10::DataPtr product = runMatmul(call, op.globalState, addresses_, symbols_, *queue))
      return own(slot, std::move(product), bytesOf(slot));
  }
  Tensors operands;
  for (const compiler::View& view : call.operands) {
    operands.push_back(tensorOver(addresses_[view.buffer], bytesOf(view.buffer), program_->device,
                                  layoutOf(view, symbols_), view.offset.evaluate(symbols_)));
  }
  Tensors results = op.call(operands, scalars_.data() + node.firstScalar, program_->device);
  for (size_t i = 0; i < call.results.size(); ++i) {
    const compiler::View& view = call.results[i];
    int64_t bytes = bytesOf(view.buffer);
    own(view.buffer, takeMemory(results[i], bytes, layoutOf(view, symbols_), view.offset.evaluate(symbols_)), bytes);
  }
}

c10::DataPtr Run::takeResult(int buffer) {
  int slot = program_->plan.results[buffer];
  // No step touches a result that has no elements, or whose contents are undefined.
  return owned_[slot] ? std::move(owned_[slot]) : allocate(program_->device, bytesOf(slot));
}

}  // namespace bide
