// Describes a graph for the compiler.
#pragma once

#include "tracer/settings.h"
#include "tracer/variant.h"

namespace bide {

compiler::Trace toTrace(const Graph& graph, const std::vector<bool>& live, const Variant& variant,
                        const Settings& settings);

}  // namespace bide
