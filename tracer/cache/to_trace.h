// Describes a graph for the compiler.
#pragma once

#include "tracer/cache/specialization.h"
#include "tracer/support/settings.h"

namespace bide {

compiler::Trace toTrace(const Graph& graph, const std::vector<bool>& live, const Specialization& specialization,
                        const Settings& settings);

}  // namespace bide
