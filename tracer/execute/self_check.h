// `check=True`: compares a compiled graph with the same graph run op by op.
#pragma once

#include "tracer/cache/program_cache.h"

namespace bide {

/// Runs both on copies of the inputs, and warns of the first value that differs, or that it could not.
void checkProgram(const Graph& graph, const Specialization& specialization, std::shared_ptr<const Program> program,
                  const Settings& settings) BIDE_NEEDS_LOCK;

}  // namespace bide
