// Describes a graph for the compiler.
#pragma once

#include "tracer/offsets.h"
#include "tracer/settings.h"

namespace bide {

compiler::Trace toTrace(const Graph& graph, const std::vector<bool>& live, const Offsets& offsets,
                        const Settings& settings);

}  // namespace bide
