// Saves traced graphs as MLIR, which irdump reads.
#pragma once

#include <filesystem>

#include "codegen/interface.h"

namespace bide {

/// Writes the first graph-NNNN.mlir that the folder does not have yet, and returns its path.
std::filesystem::path saveTrace(const compiler::Trace& trace, const std::filesystem::path& folder,
                                const std::string& ending = {});
/// Saves into a new folder among the temporary files.
std::filesystem::path saveTraceTemporarily(const compiler::Trace& trace);

}  // namespace bide
