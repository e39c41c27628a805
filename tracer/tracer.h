// Keeps the pending graph: adds ops to it, and flushes it when something needs their results.
#pragma once

#include "tracer/cuts.h"
#include "tracer/executor.h"
#include "tracer/journal.h"
#include "tracer/read_rhythm.h"
#include "tracer/regions.h"

namespace bide {

/// There is one for the process. All but `get` and `defersOn` need the TracerLock.
class Tracer {
 public:
  enum class Verdict : uint8_t { Recorded, AtOnce, Pointless, Unknown, TryAgain };

  static Tracer& get();

  bool defersOn(c10::DeviceType type) const {
    return deferredType_.load(std::memory_order_relaxed) == type &&
           (!forBideDevice_.load(std::memory_order_relaxed) || InDeviceOp::isActive());
  }
  /// Flushes, then takes new settings or, given none, stops deferring.
  void configure(const Settings* settings);
  const Settings& settings() const { return settings_; }

  /// If the op is recorded, `returns` gets what it returns.
  Verdict record(const Invocation& call, std::span<c10::IValue> arguments, Signature::Values& returns);
  void learn(std::unique_ptr<Signature> signature, const Outline& outline);
  SignatureTable& signatures() { return trie_->signatures(); }
  bool hasPendingOps() const { return !graph_.nodes.empty(); }
  bool isInTrainingStep() const { return cuts_.isInTrainingStep(); }
  void noteRead() { rhythm_.noteRead(); }
  void noteOpAtOnce() { rhythm_.noteOp(); }
  void forgetPaths(const char* reason);
  /// Puts off the allocation of a storage's memory, which fusion may make needless.
  Buffer& promise(c10::StorageImpl& storage, int64_t bytes);
  std::optional<c10::Scalar> peek(const at::Tensor& tensor) const;

  /// Makes the buffer's storage an ordinary one, with its contents.
  void settle(Buffer& buffer, Cause cause);
  void settleAll(Cause cause);
  /// Orders what comes next on the device's current stream after all that was recorded on another.
  void enterStream(c10::Device device);
  c10::Stream stream() const { return graph_.stream; }
  LateErrors& errors() { return errors_; }
  Regions& regions() { return regions_; }

 private:
  friend class Regions;

  struct Wiring {
    /// For a buffer that the graph has not used before.
    static int64_t codeFor(const Buffer& buffer) { return ~int64_t{buffer.input}; }
    c10::SmallVector<int64_t, 8> words;
    int64_t inputBytes = 0;
  };

  void flush(Cause cause);
  void settleBlank(Buffer& buffer);
  void addBuffer(Buffer& buffer, c10::ScalarType dtype);
  bool resizeOutputs(const Invocation& call, const Signature& signature);
  /// Null if the storage cannot be deferred on.
  Buffer* wireStorage(c10::StorageImpl& storage, c10::ScalarType dtype, Wiring& wiring);
  Verdict wire(const Invocation& call, const Signature& signature, Wiring& wiring);
  TrieNode* findPlace(const Signature& signature, const Wiring& wiring, std::span<const Graph::Operand> operands);
  /// For operands that are in the graph already. Returns where in the random stream the op draws.
  PhiloxState addNode(TrieNode& place, size_t firstOperand, std::span<const int64_t> scalars,
                      c10::function_ref<at::Generator()> generator);
  void unwire(size_t buffers, size_t operands);
  TrieNode& cursor() { return graph_.nodes.empty() ? *trie_->root() : *graph_.nodes.back().place; }
  /// For an empty graph. True if signatures may have been dropped.
  bool makeRoom();

  std::atomic<c10::DeviceType> deferredType_ = c10::kMeta;
  std::atomic<bool> forBideDevice_ = false;
  Settings settings_;
  std::unique_ptr<Trie> trie_ = std::make_unique<Trie>();
  Graph graph_;
  /// Promised buffers that no op has used yet.
  std::vector<Buffer*> blanks_;
  Cuts cuts_;
  ReadRhythm rhythm_;
  std::unique_ptr<Executor> executor_ = std::make_unique<Executor>();
  LateErrors errors_;
  Regions regions_{*this};
  /// Whether a graph has been launched on the graph's stream since that became the stream.
  bool launchedOnStream_ = false;
};

}  // namespace bide
