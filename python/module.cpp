// The extension module bide._C. It uses only Python's stable ABI, so tensors and storages come as addresses.
#include <c10/util/FunctionRef.h>

#include <array>

#include "codegen/inspect.h"
#include "device/device.h"
#include "python/frontend.h"
#include "tracer/scope.h"

namespace bide::python {
namespace {

class Warnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }
  std::vector<std::string> messages;
};

void setError(const std::exception_ptr& exception) {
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

/// Runs `action` without the GIL, and passes its warnings and errors on to Python.
bool callTracer(c10::function_ref<void()> action) {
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

PyObject* noneIf(bool succeeded) { return succeeded ? Py_BuildValue("") : nullptr; }

std::optional<std::vector<std::string>> toStrings(PyObject* list) {
  std::vector<std::string> strings;
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    Object bytes(PyUnicode_EncodeFSDefault(PyList_GetItem(list, i)));
    if (!bytes) return std::nullopt;
    strings.emplace_back(PyBytes_AsString(bytes.get()));
  }
  return strings;
}

PyObject* toDict(const std::map<std::string, int64_t>& counts) {
  PyObject* dict = PyDict_New();
  for (const auto& [name, count] : counts)
    PyDict_SetItemString(dict, name.c_str(), Object(PyLong_FromLongLong(count)).get());
  return dict;
}

PyObject* connect(PyObject* /*module*/, PyObject* args) {
  PyObject* list = nullptr;
  if (PyArg_ParseTuple(args, "O!", &PyList_Type, &list) == 0) return nullptr;
  std::optional<std::vector<std::string>> folders = toStrings(list);
  if (folders) connectFrontend(*folders);
  return noneIf(folders.has_value());
}

PyObject* open(PyObject* /*module*/, PyObject* args) {
  const char* device = nullptr;
  int policy = 0;
  int check = 0;
  int forBideDevice = 0;
  int standing = 0;
  if (PyArg_ParseTuple(args, "sippp", &device, &policy, &check, &forBideDevice, &standing) == 0) return nullptr;
  std::optional<int64_t> scope;
  bool succeeded = callTracer([&] {
    std::optional<Settings> settings = settingsFromEnvironment(
        c10::Device(device).type(), policy < 0 ? std::nullopt : std::optional(static_cast<Policy>(policy)));
    if (!settings) return;
    settings->check = check != 0;
    settings->forBideDevice = forBideDevice != 0;
    settings->standing = standing != 0;
    scope = openScope(*settings);
  });
  return scope && succeeded ? PyLong_FromLongLong(*scope) : noneIf(succeeded);
}

void installDevice(bool onCuda) { device::install(onCuda ? c10::kCUDA : c10::kCPU); }

PyObject* memoryStats(PyObject* /*module*/, PyObject* /*args*/) {
  HostPoolStats pool = readHostPool();
  return toDict({{"live_bytes", pool.live},
                 {"peak_bytes", pool.peak},
                 {"cached_bytes", pool.cached},
                 {"planned_bytes", mostPlannedBytes().load()}});
}

PyObject* close(PyObject* /*module*/, PyObject* args) {
  Py_ssize_t scope = 0;
  return noneIf(PyArg_ParseTuple(args, "n", &scope) != 0 && callTracer([&] { closeScope(scope); }));
}

PyObject* syncPending(PyObject* /*module*/, PyObject* args) {
  int wait = 0;
  const char* reason = nullptr;
  return noneIf(PyArg_ParseTuple(args, "ps", &wait, &reason) != 0 && callTracer([&] { sync(wait != 0, reason); }));
}

template <void (*Action)(bool)>
PyObject* withFlag(PyObject* /*module*/, PyObject* args) {
  int flag = 0;
  return noneIf(PyArg_ParseTuple(args, "p", &flag) != 0 && callTracer([&] { Action(flag != 0); }));
}

template <void (*Action)()>
PyObject* withNothing(PyObject* /*module*/, PyObject* /*args*/) {
  return noneIf(callTracer(Action));
}

template <typename Impl>
PyObject* materializeAt(PyObject* /*module*/, PyObject* args) {
  Py_ssize_t address = 0;
  int keepsPointer = 0;
  const char* reason = nullptr;
  return noneIf(PyArg_ParseTuple(args, "nps", &address, &keepsPointer, &reason) != 0 &&
                callTracer([&] { materialize(*std::bit_cast<Impl*>(address), keepsPointer != 0, reason); }));
}

PyObject* notePrivateFileAt(PyObject* /*module*/, PyObject* args) {
  Py_ssize_t address = 0;
  return noneIf(PyArg_ParseTuple(args, "n", &address) != 0 &&
                callTracer([&] { notePrivateFile(*std::bit_cast<c10::StorageImpl*>(address)); }));
}

PyObject* standInForRootAt(PyObject* /*module*/, PyObject* args) {
  Py_ssize_t root = 0;
  Py_ssize_t standIn = 0;
  bool stands = false;
  auto attempt = [&] {
    stands = standInForRoot(*std::bit_cast<c10::TensorImpl*>(root), *std::bit_cast<c10::TensorImpl*>(standIn));
  };
  if (PyArg_ParseTuple(args, "nn", &root, &standIn) == 0 || !callTracer(attempt)) return nullptr;
  return PyBool_FromLong(stands ? 1 : 0);
}

PyObject* isPendingAt(PyObject* /*module*/, PyObject* args) {
  Py_ssize_t address = 0;
  if (PyArg_ParseTuple(args, "n", &address) == 0) return nullptr;
  return PyBool_FromLong(isPending(*std::bit_cast<c10::TensorImpl*>(address)) ? 1 : 0);
}

PyObject* exchangeEager(PyObject* /*module*/, PyObject* args) {
  int eager = 0;
  if (PyArg_ParseTuple(args, "p", &eager) == 0) return nullptr;
  return PyBool_FromLong(
      exchangeThreadMode(eager != 0 ? ThreadMode::Eager : ThreadMode::Record) != ThreadMode::Record ? 1 : 0);
}

PyObject* metrics(PyObject* /*module*/, PyObject* /*args*/) {
  Metrics all = readMetrics();
  return Py_BuildValue("NN", toDict(all.totals), toDict(all.fallbacks));
}

PyObject* eventLog(PyObject* /*module*/, PyObject* /*args*/) {
  PyObject* list = PyList_New(0);
  for (const EventLogEntry& entry : readEventLog()) {
    Object row(Py_BuildValue("issnd", static_cast<int>(entry.kind), entry.cause.c_str(), entry.source.str().c_str(),
                             static_cast<Py_ssize_t>(entry.count), entry.seconds));
    if (row) PyList_Append(list, row.get());
  }
  return list;
}

void reset() {
  resetMetrics();
  resetHostPoolPeak();
  clearEventLog();
}

PyObject* inspectGraph(PyObject* /*module*/, PyObject* args) {
  std::array<const char*, 4> strings{};
  Py_ssize_t size = 0;
  if (PyArg_ParseTuple(args, "y#yss", strings.data(), &size, &strings[1], &strings[2], &strings[3]) == 0)
    return nullptr;
  std::string text;
  if (!callTracer([&] {
        text =
            compiler::inspect(std::string(strings[0], size), strings[1], strings[2], compiler::parseTarget(strings[3]));
      }))
    return nullptr;
  return PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
}

PyObject* listOps(PyObject* /*module*/, PyObject* /*args*/) {
  PyObject* dict = PyDict_New();
  for (const auto& [baseName, kind] : deferredOps())
    PyDict_SetItemString(dict, baseName.c_str(), Object(PyUnicode_FromString(kind)).get());
  return dict;
}

template <bool (*Question)()>
PyObject* answer(PyObject* /*module*/, PyObject* /*args*/) {
  return PyBool_FromLong(Question() ? 1 : 0);
}

PyObject* typeModified(PyObject* /*module*/, PyObject* args) {
  PyTypeObject* type = nullptr;
  if (PyArg_ParseTuple(args, "O!", &PyType_Type, &type) == 0) return nullptr;
  PyType_Modified(type);
  return noneIf(true);
}

std::array methods{
    PyMethodDef{"connect", connect, METH_VARARGS},
    PyMethodDef{"open_scope", open, METH_VARARGS},
    PyMethodDef{"close_scope", close, METH_VARARGS},
    PyMethodDef{"sync", syncPending, METH_VARARGS},
    PyMethodDef{"set_capturing", withFlag<setCapturing>, METH_VARARGS},
    PyMethodDef{"forget_graphs", withNothing<forgetGraphs>, METH_NOARGS},
    PyMethodDef{"before_fork", withNothing<beforeFork>, METH_NOARGS},
    PyMethodDef{"after_fork", withFlag<afterFork>, METH_VARARGS},
    PyMethodDef{"materialize_tensor", materializeAt<c10::TensorImpl>, METH_VARARGS},
    PyMethodDef{"materialize_storage", materializeAt<c10::StorageImpl>, METH_VARARGS},
    PyMethodDef{"note_private_file", notePrivateFileAt, METH_VARARGS},
    PyMethodDef{"stand_in_for_root", standInForRootAt, METH_VARARGS},
    PyMethodDef{"is_pending", isPendingAt, METH_VARARGS},
    PyMethodDef{"exchange_eager", exchangeEager, METH_VARARGS},
    PyMethodDef{"install_device", withFlag<installDevice>, METH_VARARGS},
    PyMethodDef{"memory_stats", memoryStats, METH_NOARGS},
    PyMethodDef{"empty_host_pool", withNothing<emptyHostPool>, METH_NOARGS},
    PyMethodDef{"metrics", metrics, METH_NOARGS},
    PyMethodDef{"event_log", eventLog, METH_NOARGS},
    PyMethodDef{"reset_metrics", withNothing<reset>, METH_NOARGS},
    PyMethodDef{"inspect", inspectGraph, METH_VARARGS},
    PyMethodDef{"deferred_ops", listOps, METH_NOARGS},
    PyMethodDef{"supports_cuda", answer<supportsCuda>, METH_NOARGS},
    PyMethodDef{"in_scope", answer<inScope>, METH_NOARGS},
    PyMethodDef{"type_modified", typeModified, METH_VARARGS},
    PyMethodDef{},
};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "bide._C", nullptr, -1, methods.data()};

}  // namespace
}  // namespace bide::python

PyMODINIT_FUNC PyInit__C() {  // NOLINT(readability-identifier-naming, bugprone-reserved-identifier)
  return PyModule_Create(&bide::python::definition);
}
