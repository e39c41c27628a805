// Watches the ops that this thread calls while the observer lives, and makes an `OpScript` of them.
#pragma once

#include <ATen/record_function.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "tracer/script/op_script.h"
#include "tracer/support/frontend.h"

namespace bide {

class OpObserver {
 public:
  struct Obstacle {
    std::string reason;
    SourceLine source;
  };

  /// `reachable` are the tensors that the ops may take, other than each other's results. Without them it only looks for
  /// obstacles. Unless `mayAsk`, it is one to read whether something is true.
  OpObserver(std::optional<std::span<const at::Tensor>> reachable, bool mayAsk);
  ~OpObserver();
  OpObserver(const OpObserver&) = delete;
  OpObserver& operator=(const OpObserver&) = delete;

  /// This thread's, or null.
  static OpObserver* current();

  /// Python that runs inside an op, such as a hook on saved tensors, runs in a replay too.
  bool isInOp() const { return depth_ > 0; }
  /// The first reason why a replay would not do what the call does.
  const std::optional<Obstacle>& obstacle() const { return obstacle_; }
  void noteObstacle(std::string reason);
  void noteCastsDropped();
  /// Null if there is an obstacle.
  std::unique_ptr<OpScript> finish(std::span<const at::Tensor> outputs);

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Known {
    /// It keeps the address from being used again.
    Weak tensor;
    int value = OpScript::kNone;
    std::optional<size_t> position;
  };

  static std::unique_ptr<at::ObserverContext> onBegin(const at::RecordFunction& call);
  static void onEnd(const at::RecordFunction& call, at::ObserverContext* context);
  void attempt(void (OpObserver::*part)(const at::RecordFunction&), const at::RecordFunction& call);
  void begin(const at::RecordFunction& call);
  void end(const at::RecordFunction& call);
  OpScript::Step& addStep(std::optional<c10::OperatorHandle> op);
  OpScript::Argument argumentOf(const c10::IValue& value);
  int valueOf(const at::Tensor& tensor);
  void addResult(const at::Tensor& tensor);
  int addValue(const at::Tensor& tensor);
  /// Whether the steps from `first` on do, given the values that they take from before.
  bool fitsRegion(size_t first, std::span<const int> inputs) const;
  bool onlyAddsNodes() const;
  bool canPoolNodes() const;

  /// Null if only obstacles are looked for.
  std::unique_ptr<OpScript> script_;
  DispatchMode outerMode_ = DispatchMode::current();
  bool mayAsk_;
  bool isAsking_ = false;
  bool hasHadEffect_ = false;
  bool hasHistory_ = false;
  size_t ops_ = 0;
  /// The device of the dropout that is under way, and of any that has drawn.
  std::optional<c10::Device> inDropoutOn_;
  std::optional<c10::Device> hasDrawnOn_;
  at::CallbackHandle callback_;
  int depth_ = 0;
  int exceptions_ = std::uncaught_exceptions();
  std::optional<Obstacle> obstacle_;
  absl::flat_hash_map<const c10::TensorImpl*, Known> known_;
  std::vector<std::pair<int, Weak>> alive_;
  absl::flat_hash_set<const c10::StorageImpl*> inputStorages_;
  std::optional<c10::Device> device_;
  bool spansDevices_ = false;
  bool usesWeights_ = false;
  /// Every cast that autocast may keep is made in the caller's mode.
  bool castsAsOutside_ = true;
  bool makesGradients_ = false;
};

}  // namespace bide
