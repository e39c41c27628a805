// Conversions between the plain data of interface.h and the IR.
#pragma once

#include "codegen/interface.h"
#include "ir/dialect.h"

namespace bide {

Expr toExpr(const compiler::Size& size);
compiler::Size toSize(const Expr& expr);
mlir::Type toType(mlir::MLIRContext* context, compiler::DType dtype);
compiler::View toView(ViewType view, int buffer);

}  // namespace bide
