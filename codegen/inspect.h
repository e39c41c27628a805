// Saved graphs, and what irdump shows of them. Like interface.h, this is plain data.
#pragma once

#include "codegen/interface.h"

namespace bide::compiler {

// These throw std::runtime_error.

/// The trace as a saved graph. `ending` says what ended it.
std::string print(const Trace& trace, const std::string& ending = {});

/// "cpu", or a GPU architecture such as "sm_90".
Target parseTarget(const std::string& name);

/// `name` is for error messages. `view` is one of
///  - a stage: "trace", "functional", "fused", "kernel", "llvm" or "ptx";
///  - "plan", the graph's ops, steps, refused fusions and memory as JSON, or "plan+code", which adds each kernel's
///  code;
///  - a pass, such as "fuse" or "simplify:2" for its second run: the graph's ops before and after it, as JSON.
std::string inspect(const std::string& savedGraph, const std::string& name, const std::string& view,
                    const Target& target);

}  // namespace bide::compiler
