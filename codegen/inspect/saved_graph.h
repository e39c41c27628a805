// The file format of saved graphs: a comment with the format's version, and the trace as MLIR.
#pragma once

#include "codegen/compilation.h"

namespace bide {

/// On the module: why the graph was launched, and at which line.
inline constexpr llvm::StringLiteral kEndingAttr = "bide.ending";

std::string toText(mlir::Operation* op, bool withLocations = false);
std::string writeSavedGraph(mlir::ModuleOp trace);
/// Throws with the file, the line and the cause.
mlir::OwningOpRef<mlir::ModuleOp> readSavedGraph(Compilation& compilation, llvm::StringRef text,
                                                 const std::string& name);
/// The same graph without its users' source lines, so that errors give lines of the file itself.
std::string withoutLocations(llvm::StringRef text);

}  // namespace bide
