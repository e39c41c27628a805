// What `bide._shadow_optimizer` does to every tensor of a list.
#pragma once

#include "python/frontend.h"

namespace bide::python {

bool addTensorLists(PyObject* module);

}  // namespace bide::python
