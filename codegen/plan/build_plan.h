#pragma once

#include "codegen/plan/batching.h"

namespace bide {

using AddKernel = llvm::function_ref<std::shared_ptr<const compiler::Kernel>(llvm::ArrayRef<KernelOp>,
                                                                             const std::string& name, int batch)>;

/// Turns the fused form of `trace` into steps on slots of memory. `drafts` gets what each step was made from.
compiler::Plan buildPlan(mlir::func::FuncOp function, const compiler::Trace& trace, const compiler::Target& target,
                         AddKernel addKernel, std::vector<DraftStep>* drafts = nullptr);

}  // namespace bide
