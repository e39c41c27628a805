// The bases of `bide.scope` and `bide.eager`.
//
// Python code can be interrupted at any point, also at the start of an `__exit__`. So entering and leaving are written
// here, and the subclasses only prepare for the one and follow up on the other.
#pragma once

#include "python/frontend.h"

namespace bide::python {

/// Adds the types `Scope` and `Eager`. False if an exception has been set.
bool addContexts(PyObject* module);

}  // namespace bide::python
