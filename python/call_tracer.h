// Calls from Python into the tracer.
#pragma once

#include <c10/util/FunctionRef.h>

#include <exception>

#include "python/frontend.h"

namespace bide::python {

/// Runs `action` without the GIL, and passes its warnings and errors on to Python. False if an exception has been set.
bool callTracer(c10::function_ref<void()> action);
bool callTracer(c10::function_ref<void()> action, void (*setError)(const std::exception_ptr&));

inline PyObject* noneIf(bool succeeded) { return succeeded ? Py_BuildValue("") : nullptr; }

}  // namespace bide::python
