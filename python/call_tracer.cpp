#include "python/call_tracer.h"

#include <c10/util/Exception.h>

#include <cstring>

namespace bide::python {
namespace {

class Warnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }
  std::vector<std::string> messages;
};

void setPlainError(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const c10::IndexError& error) {
    PyErr_SetString(PyExc_IndexError, error.what_without_backtrace());
  } catch (const c10::ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what_without_backtrace());
  } catch (const c10::OutOfMemoryError& error) {
    Object torch(PyImport_ImportModule("torch"));
    Object type(torch ? PyObject_GetAttrString(torch.get(), "OutOfMemoryError") : nullptr);
    if (type) PyErr_SetString(type.get(), error.what_without_backtrace());
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (const std::exception& error) {
    Object message(PyUnicode_DecodeUTF8(error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
    PyErr_SetObject(PyExc_RuntimeError, message.get());
  }
}

}  // namespace

bool callTracer(c10::function_ref<void()> action) { return callTracer(action, setPlainError); }

bool callTracer(c10::function_ref<void()> action, void (*setError)(const std::exception_ptr&)) {
  Warnings warnings;
  std::exception_ptr exception;
  PyThreadState* state = PyEval_SaveThread();
  try {
    c10::WarningUtils::WarningHandlerGuard collect(&warnings);
    action();
  } catch (const std::exception&) {
    exception = std::current_exception();
  }
  PyEval_RestoreThread(state);
  for (const std::string& message : warnings.messages) {
    if (!exception && PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 2) != 0) return false;
  }
  if (exception) setError(exception);
  return !exception;
}

}  // namespace bide::python
