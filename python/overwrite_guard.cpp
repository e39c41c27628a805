#include "python/overwrite_guard.h"

#include "python/call_tracer.h"

#include <fcntl.h>

#include <cstring>
#include <filesystem>

#include "tracer/scope.h"

// Every version of Python exports this, though the stable ABI does not list it. A hook written in Python would slow
// down every audited call, such as `id`.
extern "C" int PySys_AddAuditHook(  // NOLINT(readability-identifier-naming)
    int (*hook)(const char*, PyObject*, void*), void* data);

namespace bide::python {
namespace {

int audit(const char* event, PyObject* args, void* /*data*/) {
  if (std::strcmp(event, "open") != 0 || !isDeferring()) return 0;
  PyObject* path = nullptr;
  PyObject* mode = nullptr;
  int flags = 0;
  PyObject* encoded = nullptr;
  if (PyArg_ParseTuple(args, "OOi", &path, &mode, &flags) == 0 || (flags & O_TRUNC) == 0 ||
      PyUnicode_FSConverter(path, static_cast<void*>(&encoded)) == 0) {
    // What is wrong with the arguments is for `open` to say.
    PyErr_Clear();
    return 0;
  }
  // New files, such as those of caches, must not decide where a graph ends.
  std::error_code unknown;
  if (!std::filesystem::is_regular_file(PyBytes_AsString(Object(encoded).get()), unknown)) return 0;
  return callTracer([] { raiseOwnErrors("a file was overwritten"); }) ? 0 : -1;
}

}  // namespace

bool guardOverwrites() { return PySys_AddAuditHook(audit, nullptr) == 0; }

}  // namespace bide::python
