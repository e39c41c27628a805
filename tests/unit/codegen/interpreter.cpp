#include "tests/unit/codegen/interpreter.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace bide::test {
namespace {

constexpr char kPoison = -1;
/// GPU kernels may read up to a multiple of their widest vector.
constexpr int64_t kGpuAlignment = 64;

int64_t roundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(double value) {
    auto word = std::bit_cast<uint32_t>(static_cast<float>(value));
    bits = (word + 0x7FFF + ((word >> 16) & 1)) >> 16;
  }
  explicit operator double() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits = 0;
};

/// Calls `body` with a value of the dtype's C++ type.
template <typename Body>
auto dispatch(DType dtype, Body body) {
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8: return body(uint8_t{});
    case DType::Int32: return body(int32_t{});
    case DType::Int64: return body(int64_t{});
    case DType::BFloat16: return body(BFloat16{});
    case DType::Float32: return body(float{});
    case DType::Float64: return body(double{});
    default: throw std::invalid_argument("the interpreter lacks this dtype");
  }
}

}  // namespace

int64_t bytesOf(DType dtype) {
  return dispatch(dtype, []<typename T>(T) { return static_cast<int64_t>(sizeof(T)); });
}

double roundTo(DType dtype, double value) {
  return dispatch(dtype, [&]<typename T>(T) { return static_cast<double>(static_cast<T>(value)); });
}

Memory::Memory(int64_t bytes, const Target& target)
    : bytes_(bytes), usable_(roundUp(bytes + kGpuAlignment, getpagesize())) {
  mapping_ = static_cast<char*>(mmap(nullptr, usable_ + getpagesize(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (mapping_ == MAP_FAILED || mprotect(mapping_, usable_, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  std::memset(mapping_, kPoison, usable_);
  data_ = mapping_ + usable_ - roundUp(bytes, target.isGpu() ? kGpuAlignment : 1);
}

Memory::~Memory() {
  auto intact = [](char byte) { return byte == kPoison; };
  EXPECT_TRUE(std::all_of(mapping_, data_, intact)) << "a write before an allocation";
  EXPECT_TRUE(std::all_of(data_ + bytes_, mapping_ + usable_, intact)) << "a write past an allocation";
  munmap(mapping_, usable_ + getpagesize());
}

std::vector<char*> Interpreter::addresses(const View& view) const {
  if (!slots.at(view.buffer)) throw std::logic_error("a slot has no memory");
  std::vector<char*> all{slots[view.buffer]->data() + (view.offset.evaluate(symbols) * bytesOf(view.dtype))};
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    int64_t size = view.sizes[dim].evaluate(symbols);
    int64_t step = view.strides[dim].evaluate(symbols) * bytesOf(view.dtype);
    for (char* start : std::exchange(all, {})) {
      for (int64_t i = 0; i < size; ++i) all.push_back(start + (i * step));
    }
  }
  return all;
}

std::vector<double> Interpreter::read(const View& view) const {
  std::vector<double> values;
  for (char* address : addresses(view)) {
    values.push_back(
        dispatch(view.dtype, [&]<typename T>(T) { return static_cast<double>(*reinterpret_cast<T*>(address)); }));
  }
  return values;
}

void Interpreter::write(const View& view, const std::vector<double>& values) {
  size_t next = 0;
  for (char* address : addresses(view)) {
    dispatch(view.dtype, [&]<typename T>(T) { *reinterpret_cast<T*>(address) = static_cast<T>(values.at(next++)); });
  }
}

void Interpreter::launch(const Plan::Launch& launch, const Target& target, char* errorFlags) {
  std::vector<int64_t> words;
  for (const Plan::Word& word : launch.words) {
    switch (word.kind) {
      case Plan::Word::Kind::Slot:
        ASSERT_TRUE(slots[word.index]) << "slot " << word.index << " has no memory";
        words.push_back(reinterpret_cast<int64_t>(slots[word.index]->data()) + word.value);
        break;
      case Plan::Word::Kind::Scalar: words.push_back(scalars.at(word.index)); break;
      case Plan::Word::Kind::Symbol: words.push_back(symbols.at(word.index)); break;
      case Plan::Word::Kind::ErrorFlags: words.push_back(reinterpret_cast<int64_t>(errorFlags)); break;
      case Plan::Word::Kind::ErrorCode: words.push_back(word.index + 1); break;
    }
  }
  const Kernel& kernel = *launch.kernel;
  ASSERT_LE(launch.count, kernel.batch);
  int64_t tasks = kernel.tasks.evaluate(symbols);
  if (target.isGpu()) return simulate(kernel, words.data(), tasks, launch.count);
  if (kernel.grain == 0) return kernel.function(words.data(), 0, tasks);
  // Threads may take tasks in any order.
  kernel.function(words.data(), tasks / 2, tasks);
  kernel.function(words.data(), 0, tasks / 2);
}

void Interpreter::run(const Plan& plan, const Target& target) {
  slots.resize(plan.slotBytes.size());
  auto allocate = [&](int slot) {
    EXPECT_FALSE(slots[slot]) << "slot " << slot << " is allocated twice";
    slots[slot] = std::make_unique<Memory>(plan.slotBytes[slot].evaluate(symbols), target);
  };
  std::vector<char> flags(plan.checks.size() + 1);
  for (const Plan::Step& step : plan.steps) {
    std::ranges::for_each(step.allocate, allocate);
    if (const auto* kernel = std::get_if<Plan::Launch>(&step.action)) {
      launch(*kernel, target, flags.data());
    } else if (const auto* copy = std::get_if<Plan::Copy>(&step.action)) {
      std::memcpy(slots[copy->to]->data(), slots[copy->from]->data(), slots[copy->to]->bytes());
    } else {
      for (const View& result : std::get<Plan::Call>(step.action).results) allocate(result.buffer);
      call(std::get<Plan::Call>(step.action));
    }
    for (int slot : step.release) slots[slot].reset();
  }
  for (size_t check = 0; check < plan.checks.size(); ++check) {
    if (flags[check + 1] != 0) failedNodes.push_back(plan.checks[check]);
  }
  EXPECT_EQ(flags[0] != 0, !failedNodes.empty());
}

}  // namespace bide::test
