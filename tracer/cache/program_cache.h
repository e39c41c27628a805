// The compiled programs, and the choice of what to compile.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "tracer/cache/compile_budget.h"
#include "tracer/cache/recompile_limit.h"
#include "tracer/support/settings.h"

namespace bide {

class ProgramCache {
 public:
  /// `noun` is what its events call a graph.
  ProgramCache(const char* noun, bool usesBackground) : noun_(noun), usesBackground_(usesBackground) {}

  /// Null if the graph is to run op by op.
  std::shared_ptr<const Program> programFor(const Graph& graph, const std::shared_ptr<Specialization>& specialization,
                                            const Settings& settings);
  void forgetPaths() {
    budget_ = {};
    recompileLimit_ = {};
    speculativeCompiles_ = 0;
    for (auto& [structure, program] : programs_)
      if (program) program->replay.reset();
  }

 private:
  enum class Wish : uint8_t { None, InBackground, Now };

  /// For a graph that has no program.
  Wish wishFor(const Graph& graph, const Specialization& specialization, const Settings& settings);
  /// Whether to compile a graph that may never come again.
  bool compilesSpeculatively(const Graph& graph, const Specialization& specialization);
  std::shared_ptr<const Program> compile(const Graph& graph, Specialization& specialization, const Settings& settings);

  const char* noun_;
  bool usesBackground_;
  /// By structure, which paths that differ only in the classes of their numbers share.
  absl::flat_hash_map<std::vector<int64_t>, std::shared_ptr<const Program>> programs_;
  absl::flat_hash_map<const Program*, int64_t> lastUse_;
  CompileBudget budget_;
  RecompileLimit recompileLimit_;
  int64_t clock_ = 0;
  /// Since a training loop was last steady.
  int speculativeCompiles_ = 0;
  bool warned_ = false;
};

std::shared_ptr<const Program> compileGraph(const Graph& graph, const compiler::Trace& trace, const Settings& settings);

}  // namespace bide
