// Python's side of the tracer's needs: the GIL, and the line of the user's code that is running.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <string>
#include <vector>

namespace bide::python {

struct Decref {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Object = std::unique_ptr<PyObject, Decref>;

/// Frames from files under `libraryFolders` are passed over in search of the user's.
/// `onLateError` is called with a position, as `FrontendHooks` describes. `watch` is that of `_custom_ops.py`.
void connectFrontend(std::vector<std::string> libraryFolders, PyObject* onLateError, PyObject* watch);

}  // namespace bide::python
