// The simulator's streams, for tests.
#pragma once

#include "python/frontend.h"

namespace bide::python {

/// Adds the functions whose names start with `simulated_`. False if an exception has been set.
bool addSimulator(PyObject* module);

}  // namespace bide::python
