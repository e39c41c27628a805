#include "runtime/replay/call_history.h"

namespace bide {
namespace {

/// Each loss makes the wait four times as long, up to this many.
constexpr int kMaxCountedLosses = 12;

std::optional<double> dropoutOf(const EagerOp& op) {
  std::optional<int> index = op.handle.schema().argumentIndexWithName("dropout_p");
  if (!index || !op.arguments[*index].isDouble()) return std::nullopt;
  return op.arguments[*index].toDouble();
}

}  // namespace

CallHistory::CallHistory(const Program& program, const compiler::Plan::Call& call)
    : call_(&call), firstScalar_(program.nodes[call.node].firstScalar) {
  auto note = [&](const compiler::Size& size) {
    if (!size.program.empty()) symbolicSizes_.push_back(&size);
  };
  for (const auto* views : {&call.operands, &call.results}) {
    for (const compiler::View& view : *views) {
      note(view.offset);
      std::ranges::for_each(view.sizes, note);
      std::ranges::for_each(view.strides, note);
    }
  }
  const EagerOp& op = *program.nodes[call.node].op;
  // An attention's only numbers are those of its dropout. If it has none, they are whatever was in memory.
  std::optional<double> dropout = dropoutOf(op);
  for (const Placeholder& placeholder : op.placeholders)
    scalarCount_ += placeholder.kind != Placeholder::Kind::Operand && dropout != 0 ? 1 : 0;
  if (!op.isCapturable) fixedObstacle_ = "may wait for the device, or keep state on the host";
  if (op.drawsRandomly || (dropout && scalarCount_ != 0)) fixedObstacle_ = "takes its random numbers from the host";
}

bool CallHistory::observe(const Frame& frame, const MemoryPlan& memory, const void* arena) {
  bool isSame = !arguments_.empty();
  size_t next = 0;
  auto note = [&](int64_t word) {
    if (next == arguments_.size()) arguments_.push_back(word);
    isSame &= std::exchange(arguments_[next++], word) == word;
  };
  auto addressOf = [&](const compiler::View& view) { return reinterpret_cast<int64_t>(frame.addresses[view.buffer]); };
  note(frame.opOf(*call_).serial);
  note(reinterpret_cast<int64_t>(arena));
  note(Placement::keptMemoryFreed());
  for (int i = 0; i < scalarCount_; ++i) note(frame.scalars[firstScalar_ + i]);
  for (const compiler::Size* size : symbolicSizes_) note(size->evaluate(frame.symbols));
  for (const compiler::View& view : call_->operands) note(addressOf(view));
  for (const compiler::View& view : call_->results) {
    const MemoryPlan::Place& place = memory.slots[view.buffer];
    note(place.isStaging && place.bytes == frame.bytesOf(view.buffer) ? 0 : addressOf(view));
  }
  steadyRuns_ = isSame ? steadyRuns_ + 1 : 0;
  return isSame;
}

void CallHistory::noteGraphLost() { graphsLost_ = std::min(graphsLost_ + 1, kMaxCountedLosses); }

const char* CallHistory::obstacle() const {
  if (fixedObstacle_ != nullptr) return fixedObstacle_;
  bool isSteady = steadyRuns_ >= (int64_t{1} << (2 * std::max(graphsLost_ - 1, 0)));
  return isSteady ? nullptr : "gets other sizes, numbers or addresses from run to run";
}

}  // namespace bide
