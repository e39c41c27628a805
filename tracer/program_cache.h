// The compiled programs for the paths of the trie.
#pragma once

#include "runtime/program.h"
#include "tracer/offsets.h"
#include "tracer/settings.h"

namespace bide {

/// A path of the trie, with one set of live buffers.
struct Variant {
  std::vector<const TrieNode*> path;
  std::vector<bool> live;
  Offsets offsets;
  int sightings = 0;
  int compiles = 0;
  std::weak_ptr<const Program> program;
  /// It cannot be compiled, or its offsets never settle.
  bool hopeless = false;
  std::string savedIn;
  /// What was flushed after it the last time, and whether that was so the time before too.
  std::weak_ptr<Variant> successor;
  bool successorIsSteady = false;
};

class ProgramCache {
 public:
  /// The graph's variant, with offsets that match it.
  std::shared_ptr<Variant> variantOf(const Graph& graph, const std::vector<bool>& live);
  /// Null if the graph is to run op by op.
  std::shared_ptr<const Program> programFor(const Graph& graph, Variant& variant, const Settings& settings);
  /// Must be called when the trie is cleared.
  void forgetPaths();

 private:
  std::shared_ptr<const Program> compile(const Graph& graph, Variant& variant, const Settings& settings);

  absl::flat_hash_map<const TrieNode*, std::vector<std::shared_ptr<Variant>>> variants_;
  size_t storedOperands_ = 0;
  /// By structure, which paths that differ only in the classes of their numbers share.
  absl::flat_hash_map<std::vector<int64_t>, std::shared_ptr<const Program>> programs_;
  absl::flat_hash_map<const Program*, int64_t> lastUse_;
  int64_t clock_ = 0;
  bool warned_ = false;
};

std::shared_ptr<const Program> compileGraph(const Graph& graph, const compiler::Trace& trace, const Settings& settings);

}  // namespace bide
