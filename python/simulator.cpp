#include "python/simulator.h"

#include <array>
#include <bit>

#include "python/call_tracer.h"
#include "runtime/base/simulated_streams.h"

namespace bide::python {
namespace {

PyObject* setStream(PyObject* /*module*/, PyObject* args) {
  simulated::StreamId stream = 0;
  if (PyArg_ParseTuple(args, "n", &stream) == 0) return nullptr;
  simulated::StreamId before = simulated::currentStream();
  simulated::setStream(stream);
  return PyLong_FromLongLong(before);
}

PyObject* copyAsync(PyObject* /*module*/, PyObject* args) {
  simulated::StreamId stream = 0;
  int64_t to = 0;
  int64_t from = 0;
  int64_t bytes = 0;
  int64_t launches = 0;
  if (PyArg_ParseTuple(args, "nnnnn", &stream, &to, &from, &bytes, &launches) == 0) return nullptr;
  simulated::copyAsync(stream, std::bit_cast<void*>(to), std::bit_cast<void*>(from), bytes, launches);
  return noneIf(true);
}

PyObject* record(PyObject* /*module*/, PyObject* args) {
  simulated::StreamId stream = 0;
  if (PyArg_ParseTuple(args, "n", &stream) == 0) return nullptr;
  return Py_BuildValue("nn", stream, simulated::record(stream).tasks);
}

PyObject* wait(PyObject* /*module*/, PyObject* args) {
  simulated::StreamId stream = 0;
  simulated::Event event{};
  if (PyArg_ParseTuple(args, "n(nn)", &stream, &event.stream, &event.tasks) == 0) return nullptr;
  simulated::wait(stream, event);
  return noneIf(true);
}

PyObject* query(PyObject* /*module*/, PyObject* args) {
  simulated::Event event{};
  if (PyArg_ParseTuple(args, "(nn)", &event.stream, &event.tasks) == 0) return nullptr;
  return PyBool_FromLong(simulated::query(event) ? 1 : 0);
}

PyObject* synchronize(PyObject* /*module*/, PyObject* args) {
  simulated::Event event{};
  if (PyArg_ParseTuple(args, "(nn)", &event.stream, &event.tasks) == 0) return nullptr;
  simulated::synchronize(event);
  return noneIf(true);
}

std::array functions{
    PyMethodDef{"simulated_set_stream", setStream, METH_VARARGS},
    PyMethodDef{"simulated_copy", copyAsync, METH_VARARGS},
    PyMethodDef{"simulated_record", record, METH_VARARGS},
    PyMethodDef{"simulated_wait", wait, METH_VARARGS},
    PyMethodDef{"simulated_query", query, METH_VARARGS},
    PyMethodDef{"simulated_synchronize", synchronize, METH_VARARGS},
    PyMethodDef{},
};

}  // namespace

bool addSimulator(PyObject* module) { return PyModule_AddFunctions(module, functions.data()) == 0; }

}  // namespace bide::python
