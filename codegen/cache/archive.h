// Turns traces, plans and launch shapes into bytes and back. One function for each type serves both ways.
#pragma once

#include <array>
#include <cstring>
#include <stdexcept>

#include "codegen/interface.h"

namespace bide {

class Archive {
 public:
  /// For writing.
  Archive() = default;
  /// For reading bytes that are known to be whole.
  explicit Archive(std::string bytes) : bytes_(std::move(bytes)), reads_(true) {}

  const std::string& bytes() const { return bytes_; }

  template <typename... Values>
  void read(Values&... values) {
    (transfer(values), ...);
  }
  template <typename... Values>
  void write(const Values&... values) {
    (transfer(const_cast<Values&>(values)), ...);
  }

 private:
  using Plan = compiler::Plan;
  using Trace = compiler::Trace;

  void transferBytes(void* data, size_t size) {
    if (!reads_) {
      bytes_.append(static_cast<const char*>(data), size);
      return;
    }
    if (size > bytes_.size() - position_) throw std::runtime_error("a cache entry ends too soon");
    std::memcpy(data, bytes_.data() + position_, size);
    position_ += size;
  }

  template <typename Container>
  void transferSize(Container& container, const Container::value_type& blank = {}) {
    size_t size = container.size();
    transfer(size);
    if (reads_) container.resize(size, blank);
  }

  template <typename T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  void transfer(T& value) {
    transferBytes(&value, sizeof(value));
  }
  void transfer(std::string& text) {
    transferSize(text);
    transferBytes(text.data(), text.size());
  }
  template <typename T>
  void transfer(std::vector<T>& items) {
    transferSize(items);
    for (T& item : items) transfer(item);
  }
  template <typename T, size_t Size>
  void transfer(std::array<T, Size>& items) {
    for (T& item : items) transfer(item);
  }
  template <typename A, typename B>
  void transfer(std::pair<A, B>& pair) {
    read(pair.first, pair.second);
  }

  void transfer(compiler::Size::Token& token) { read(token.kind, token.value, token.hint); }
  void transfer(compiler::Size& size) { read(size.constant, size.program); }
  void transfer(compiler::View& view) { read(view.buffer, view.dtype, view.sizes, view.strides, view.offset); }
  void transfer(compiler::Argument& value) {
    read(value.kind, value.dtype, value.integer, value.real, value.text, value.items);
  }
  void transfer(Trace::Buffer& buffer) {
    read(buffer.dtype, buffer.elements, buffer.input, buffer.written, buffer.live);
  }
  /// Source lines do not affect the code.
  void transfer(Trace::Node& node) {
    read(node.op, node.arguments, node.operands, node.mutated, node.results, node.firstScalar, node.opaque);
  }
  void transfer(Trace& trace) { read(trace.buffers, trace.scalars, trace.nodes); }

  void transfer(compiler::TensorMap& map) {
    read(map.word, map.offsetBytes, map.dtype, map.sizes, map.strideBytes, map.box);
  }
  void transfer(Plan::Word& word) { read(word.kind, word.index, word.value); }
  /// Of the kernel, only what it takes to find its code.
  void transfer(Plan::Launch& launch) {
    compiler::Kernel named;
    if (!reads_) named = {.name = launch.kernel->name, .batch = launch.kernel->batch};
    read(named.name, named.batch, launch.words, launch.count);
    if (reads_) launch.kernel = std::make_shared<compiler::Kernel>(std::move(named));
  }
  void transfer(Plan::Call& call) { read(call.node, call.operands, call.results); }
  void transfer(Plan::Copy& copy) { read(copy.from, copy.to); }
  void transfer(Plan::Step& step) {
    size_t action = step.action.index();
    read(action, step.allocate, step.release, step.writes, step.lastNode);
    if (reads_)
      step.action = std::array<decltype(step.action), 3>{Plan::Launch(), Plan::Call(), Plan::Copy()}.at(action);
    std::visit([&](auto& chosen) { transfer(chosen); }, step.action);
  }
  void transfer(std::vector<Plan::Step>& steps) {
    transferSize(steps, {.action = Plan::Copy()});
    for (Plan::Step& step : steps) transfer(step);
  }
  void transfer(Plan& plan) { read(plan.slotBytes, plan.steps, plan.results, plan.checks); }

  std::string bytes_;
  size_t position_ = 0;
  bool reads_ = false;
};

}  // namespace bide
