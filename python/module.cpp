// The extension module bide._C. It uses only Python's stable ABI, so tensors and storages come as addresses.

#include <array>

#include "codegen/inspect.h"
#include "device/device.h"
#include "python/call_tracer.h"
#include "python/calls.h"
#include "python/contexts.h"
#include "python/overwrite_guard.h"
#include "python/simulator.h"
#include "python/tensor_lists.h"
#include "python/torch_python.h"
#include "tracer/scope.h"

namespace bide::python {
namespace {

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
  PyObject* onLateError = nullptr;
  PyObject* watch = nullptr;
  if (PyArg_ParseTuple(args, "O!OO", &PyList_Type, &list, &onLateError, &watch) == 0) return nullptr;
  std::optional<std::vector<std::string>> folders = toStrings(list);
  if (folders) connectFrontend(*folders, onLateError, watch);
  return noneIf(folders && guardOverwrites());
}

void installDevice(bool onCuda) { device::install(onCuda ? c10::kCUDA : c10::kCPU); }

PyObject* memoryStats(PyObject* /*module*/, PyObject* /*args*/) {
  HostPoolStats pool = readHostPool();
  return toDict({{"live_bytes", pool.live},
                 {"peak_bytes", pool.peak},
                 {"cached_bytes", pool.cached},
                 {"planned_bytes", mostPlannedBytes().load()}});
}

PyObject* raiseErrors(PyObject* /*module*/, PyObject* args) {
  const char* reason = nullptr;
  return noneIf(PyArg_ParseTuple(args, "s", &reason) != 0 && callTracer([&] { raiseOwnErrors(reason); }));
}

PyObject* pendingWork(PyObject* /*module*/, PyObject* /*args*/) {
  std::optional<PendingWork> work;
  if (!callTracer([&] { work = describePendingWork(); })) return nullptr;
  if (!work) return noneIf(true);
  return Py_BuildValue("nns", work->position, work->unprovenBytes, work->device.str().c_str());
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

PyObject* resizeLazilyAt(PyObject* /*module*/, PyObject* args) {
  Py_ssize_t address = 0;
  Py_ssize_t bytes = 0;
  bool isDone = false;
  if (PyArg_ParseTuple(args, "nn", &address, &bytes) == 0 ||
      !callTracer([&] { isDone = resizeLazily(*std::bit_cast<c10::StorageImpl*>(address), bytes); }))
    return nullptr;
  return PyBool_FromLong(isDone ? 1 : 0);
}

/// A negative device stands for the simulator.
c10::Stream streamOf(int device, c10::StreamId id) {
  return c10::Stream(
      c10::Stream::UNSAFE,
      device < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(device)), id);
}

PyObject* postponeEventOn(PyObject* /*module*/, PyObject* args) {
  int device = 0;
  Py_ssize_t id = 0;
  std::optional<int64_t> position;
  if (PyArg_ParseTuple(args, "in", &device, &id) == 0 ||
      !callTracer([&] { position = postponeEvent(streamOf(device, id)); }))
    return nullptr;
  return position ? PyLong_FromLongLong(*position) : noneIf(true);
}

PyObject* followPendingOpsOn(PyObject* /*module*/, PyObject* args) {
  int device = 0;
  Py_ssize_t id = 0;
  Py_ssize_t position = 0;
  bool follows = false;
  if (PyArg_ParseTuple(args, "inn", &device, &id, &position) == 0 ||
      !callTracer([&] { follows = followPendingOps(streamOf(device, id), position); }))
    return nullptr;
  return PyBool_FromLong(follows ? 1 : 0);
}

template <void (*Note)(const at::Tensor&)>
PyObject* withTensor(PyObject* /*module*/, PyObject* tensor) {
  return noneIf(callTracer([&] { Note(tensorIn(tensor)); }));
}

PyObject* standInForRootAt(PyObject* /*module*/, PyObject* args) {
  Py_ssize_t root = 0;
  Py_ssize_t standIn = 0;
  PyObject* list = nullptr;
  if (PyArg_ParseTuple(args, "nnO!", &root, &standIn, &PyList_Type, &list) == 0) return nullptr;
  std::vector<c10::TensorImpl*> wanted(PyList_Size(list));
  for (Py_ssize_t i = 0; i < std::ssize(wanted); ++i)
    wanted[i] = tensorIn(PyList_GetItem(list, i)).unsafeGetTensorImpl();
  bool stands = false;
  auto attempt = [&] {
    stands = standInForRoot(*std::bit_cast<c10::TensorImpl*>(root), *std::bit_cast<c10::TensorImpl*>(standIn), wanted);
  };
  if (!callTracer(attempt)) return nullptr;
  return PyBool_FromLong(stands ? 1 : 0);
}

PyObject* noteEngineRunFor(PyObject* /*module*/, PyObject* args) {
  const char* reason = nullptr;
  return noneIf(PyArg_ParseTuple(args, "s", &reason) != 0 && callTracer([&] { noteEngineRun(reason); }));
}

PyObject* runningNode(PyObject* /*module*/, PyObject* /*args*/) {
  return torch::autograd::functionToPyObject(BackwardReplay::runningNode());
}

PyObject* isPendingAt(PyObject* /*module*/, PyObject* args) {
  Py_ssize_t address = 0;
  if (PyArg_ParseTuple(args, "n", &address) == 0) return nullptr;
  return PyBool_FromLong(isPending(*std::bit_cast<c10::TensorImpl*>(address)) ? 1 : 0);
}

PyObject* metrics(PyObject* /*module*/, PyObject* /*args*/) {
  Metrics all = readMetrics();
  return Py_BuildValue("NN", toDict(all.totals), toDict(all.fallbacks));
}

PyObject* eventLog(PyObject* /*module*/, PyObject* /*args*/) {
  PyObject* list = PyList_New(0);
  for (const EventLogEntry& entry : readEventLog()) {
    Object row(Py_BuildValue("issndnd", static_cast<int>(entry.kind), entry.cause.c_str(), entry.source.str().c_str(),
                             static_cast<Py_ssize_t>(entry.count), entry.seconds,
                             static_cast<Py_ssize_t>(entry.steadyCount), entry.steadySeconds));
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
    PyMethodDef{"raise_errors", raiseErrors, METH_VARARGS},
    PyMethodDef{"pending_work", pendingWork, METH_NOARGS},
    PyMethodDef{"before_stream_change", withNothing<beforeStreamChange>, METH_NOARGS},
    PyMethodDef{"launch_collectives", withNothing<launchCollectives>, METH_NOARGS},
    PyMethodDef{"set_coalescing", withFlag<setCoalescing>, METH_VARARGS},
    PyMethodDef{"postpone_event", postponeEventOn, METH_VARARGS},
    PyMethodDef{"follow_pending_ops", followPendingOpsOn, METH_VARARGS},
    PyMethodDef{"sync", syncPending, METH_VARARGS},
    PyMethodDef{"set_suspended", withFlag<setSuspended>, METH_VARARGS},
    PyMethodDef{"forget_graphs", withNothing<forgetGraphs>, METH_NOARGS},
    PyMethodDef{"await_compiles", withNothing<awaitCompiles>, METH_NOARGS},
    PyMethodDef{"before_fork", withNothing<beforeFork>, METH_NOARGS},
    PyMethodDef{"after_fork", withFlag<afterFork>, METH_VARARGS},
    PyMethodDef{"materialize_tensor", materializeAt<c10::TensorImpl>, METH_VARARGS},
    PyMethodDef{"materialize_storage", materializeAt<c10::StorageImpl>, METH_VARARGS},
    PyMethodDef{"resize_lazily", resizeLazilyAt, METH_VARARGS},
    PyMethodDef{"note_private_file", notePrivateFileAt, METH_VARARGS},
    PyMethodDef{"note_owned", withTensor<noteOwned>, METH_O},
    PyMethodDef{"note_lent", withTensor<noteLent>, METH_O},
    PyMethodDef{"stand_in_for_root", standInForRootAt, METH_VARARGS},
    PyMethodDef{"retire_nodes_with", withTensor<retireNodesWith>, METH_O},
    PyMethodDef{"note_engine_run", noteEngineRunFor, METH_VARARGS},
    PyMethodDef{"running_node", runningNode, METH_NOARGS},
    PyMethodDef{"is_pending", isPendingAt, METH_VARARGS},

    PyMethodDef{"install_device", withFlag<installDevice>, METH_VARARGS},
    PyMethodDef{"memory_stats", memoryStats, METH_NOARGS},
    PyMethodDef{"empty_host_pool", withNothing<emptyHostPool>, METH_NOARGS},
    PyMethodDef{"metrics", metrics, METH_NOARGS},
    PyMethodDef{"event_log", eventLog, METH_NOARGS},
    PyMethodDef{"reset_metrics", withNothing<reset>, METH_NOARGS},
    PyMethodDef{"inspect", inspectGraph, METH_VARARGS},
    PyMethodDef{"deferred_ops", listOps, METH_NOARGS},
    PyMethodDef{"supports_cuda", answer<supportsCuda>, METH_NOARGS},
    PyMethodDef{"runs_on_gpu", answer<lastRanOnGpu>, METH_NOARGS},
    PyMethodDef{"in_scope", answer<inScope>, METH_NOARGS},
    PyMethodDef{"type_modified", typeModified, METH_VARARGS},
    PyMethodDef{},
};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "bide._C", nullptr, -1, methods.data()};

}  // namespace
}  // namespace bide::python

PyMODINIT_FUNC PyInit__C() {  // NOLINT(readability-identifier-naming, bugprone-reserved-identifier)
  using namespace bide::python;
  Object module(PyModule_Create(&definition));
  bool isWhole = module && addContexts(module.get()) && addSimulator(module.get()) && addCalls(module.get()) &&
                 addTensorLists(module.get());
  return isWhole ? module.release() : nullptr;
}
