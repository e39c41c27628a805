// Records graphs from real tensors without the dispatcher's hooks, so that each part of the tracer can be tested alone.
#pragma once

#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include "tracer/graph/graph_builder.h"

namespace bide {

using Arguments = torch::jit::Stack;

inline const OpInfo& opNamed(const std::string& name, const char* overload = "") {
  static auto* const kOps = new std::map<std::string, OpInfo>;
  auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), overload);
  return kOps->try_emplace(name + "." + overload, handle).first->second;
}

inline std::unique_ptr<OpMeta> learn(const OpCall& call) {
  return learnByProbing(call, [&](Arguments& stack) { call.op.handle.callBoxed(stack); });
}

class Recording : public testing::Test {
 protected:
  ~Recording() override { discard(); }

  const Graph& graph() const { return builder_.graph(); }
  GraphBuilder::Status status() const { return status_; }

  const OpMeta& metaOf(const OpCall& call) {
    if (builder_.findMeta(call.key()) == nullptr) builder_.trie().metas().learn(learn(call), ShapePattern(call));
    return *builder_.findMeta(call.key());
  }

  /// Returns the op's new result, if it has one.
  at::Tensor record(const OpInfo& op, const Arguments& arguments) {
    OpCall call(op, arguments, c10::kCPU);
    const OpMeta& meta = metaOf(call);
    std::vector<GraphBuilder::Operand> operands;
    for (const at::Tensor* operand : call.operands)
      operands.push_back({.tensor = operand, .offset = operand->storage_offset()});
    at::Tensor made;
    TracerLock lock;
    auto makeResult = [&](const OpMeta::Result& result) BIDE_NEEDS_LOCK -> LazyStorage& {
      made = tensorOver(emptyStorage(c10::kCPU), result.layout, result.offset);
      return LazyStorage::allocateLazily(storageOf(made), result.bytes);
    };
    status_ = builder_.append(meta, operands, call.scalars, [&] { return call.generator(); }, makeResult).status;
    return made;
  }

  at::Tensor negate(at::Tensor x, int times = 1) {
    while (times-- > 0) x = record(opNamed("neg"), {x});
    return x;
  }

  /// Ends the graph without running it.
  void discard() {
    TracerLock lock;
    builder_.finishGraph();
  }

 private:
  GraphBuilder builder_;
  GraphBuilder::Status status_{};
};

}  // namespace bide
