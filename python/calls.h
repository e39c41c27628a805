// What `bide._calls` needs to observe a call of a module, and to replay it.
#pragma once

#include "python/frontend.h"

namespace bide::python {

bool addCalls(PyObject* module);

}  // namespace bide::python
