#pragma once

#include "codegen/interface.h"
#include "ir/dialect.h"

namespace bide {

/// A module with one function. Its arguments are the input buffers and then the scalars, and its results are the
/// buffers that are written and live.
mlir::OwningOpRef<mlir::ModuleOp> importTrace(mlir::MLIRContext& context, const compiler::Trace& trace);

}  // namespace bide
