// Ops that other threads began before deferring did, and that the tracer therefore never saw.
//
// Their kernels go on to call other ops, and expect those to have run when they return. Such a call looks like any
// other, except that the interpreter has not moved on.
#pragma once

namespace bide {

/// Call it as deferring starts, inside `FrontendHooks::exclusively`.
void noteOlderOps();

/// Whether this thread may still be inside one.
bool mayBeInOlderOp();

/// Whether any thread may.
bool mayHaveOlderOps();

}  // namespace bide
