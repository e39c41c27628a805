#include "python/calls.h"

#include <array>

#include "python/call_tracer.h"
#include "python/pattern.h"
#include "python/torch_python.h"
#include "tracer/scope.h"

namespace bide::python {
namespace {

struct Observation {
  std::unique_ptr<OpObserver> observer;
  std::vector<Py_ssize_t> places;
};

thread_local Observation observation;

template <typename T>
T* inCapsule(PyObject* capsule) {
  return static_cast<T*>(PyCapsule_GetPointer(capsule, typeid(T).name()));
}

template <typename T>
PyObject* toCapsule(std::unique_ptr<T> value) {
  return PyCapsule_New(value.release(), typeid(T).name(), [](PyObject* capsule) { delete inCapsule<T>(capsule); });
}

std::vector<at::Tensor> tensorsFrom(PyObject* list, Py_ssize_t first) {
  std::vector<at::Tensor> tensors;
  for (Py_ssize_t i = first; i < PyList_Size(list); ++i) tensors.push_back(tensorIn(PyList_GetItem(list, i)));
  return tensors;
}

PyObject* pythonPolicy(PyObject* /*module*/, PyObject* /*args*/) {
  return PyLong_FromLong(static_cast<int>(OpObserver::current() == nullptr ? skipsPython() : Policy::Never));
}

PyObject* recordedOps(PyObject* /*module*/, PyObject* /*args*/) {
  int64_t position = 0;
  return callTracer([&] { position = opsRecordedInAll(); }) ? PyLong_FromLongLong(position) : nullptr;
}

PyObject* makePattern(PyObject* /*module*/, PyObject* checks) {
  std::unique_ptr<Pattern> pattern = Pattern::of(checks);
  return pattern ? toCapsule(std::move(pattern)) : nullptr;
}

/// The objects at a tuple of places, or else all.
Object listOf(std::span<PyObject* const> objects, PyObject* places) {
  Py_ssize_t size = places != nullptr ? PyTuple_Size(places) : std::ssize(objects);
  Object list(PyList_New(size));
  for (Py_ssize_t i = 0; list && i < size; ++i) {
    Py_ssize_t place = places != nullptr ? PyLong_AsSsize_t(PyTuple_GetItem(places, i)) : i;
    PyList_SetItem(list.get(), i, Py_NewRef(objects[place]));
  }
  return list;
}

/// Returns the key, its capture among the given ones, and the objects that this takes. With none, all the objects.
PyObject* match(PyObject* /*module*/, PyObject* args) {
  PyObject* capsule = nullptr;
  PyObject* roots = nullptr;
  PyObject* captures = nullptr;
  if (PyArg_ParseTuple(args, "OO!O!", &capsule, &PyTuple_Type, &roots, &PyDict_Type, &captures) == 0) return nullptr;
  auto* pattern = inCapsule<Pattern>(capsule);
  if (pattern == nullptr) return nullptr;
  std::vector<int64_t> key;
  auto describe = [&](std::span<PyObject* const> objects) -> Object {
    Object bytes(Py_BuildValue("y#", key.data(), std::ssize(key) * Py_ssize_t{sizeof(int64_t)}));
    if (!bytes) return nullptr;
    PyObject* found = PyDict_GetItem(captures, bytes.get());
    bool isFound = found != nullptr && found != Py_None;
    Object list = listOf(objects, isFound ? PyTuple_GetItem(found, 0) : nullptr);
    return Object(list ? PyTuple_Pack(3, bytes.get(), isFound ? found : Py_None, list.get()) : nullptr);
  };
  Object result = appendCallModes(key) ? pattern->match(roots, key, describe) : nullptr;
  return result ? result.release() : noneIf(PyErr_Occurred() == nullptr);
}

PyObject* hashLayouts(PyObject* /*module*/, PyObject* args) {
  PyObject* arguments = nullptr;
  PyObject* keywords = nullptr;
  PyObject* tensorClass = nullptr;
  if (PyArg_ParseTuple(args, "O!O!O", &PyTuple_Type, &arguments, &PyDict_Type, &keywords, &tensorClass) == 0)
    return nullptr;
  return PyLong_FromSize_t(hashOfLayouts(arguments, keywords, tensorClass));
}

PyObject* isIntercepted(PyObject* /*module*/, PyObject* /*args*/) {
  std::vector<int64_t> key;
  return PyBool_FromLong(appendCallModes(key) ? 0 : 1);
}

PyObject* changedSince(PyObject* /*module*/, PyObject* args) {
  PyObject* capsule = nullptr;
  PyObject* objects = nullptr;
  if (PyArg_ParseTuple(args, "OO!", &capsule, &PyList_Type, &objects) == 0) return nullptr;
  const Pattern* pattern = inCapsule<Pattern>(capsule);
  if (pattern == nullptr) return nullptr;
  PyObject* list = PyList_New(0);
  for (Py_ssize_t check : pattern->changedSince(objects)) PyList_Append(list, Object(PyLong_FromSsize_t(check)).get());
  return list;
}

PyObject* beginObserving(PyObject* /*module*/, PyObject* args) {
  PyObject* objects = nullptr;
  PyObject* places = nullptr;
  int mayAsk = 0;
  if (PyArg_ParseTuple(args, "p|O!O!", &mayAsk, &PyList_Type, &objects, &PyList_Type, &places) == 0) return nullptr;
  observation = {};
  std::vector<at::Tensor> tensors;
  for (Py_ssize_t i = 0; places != nullptr && i < PyList_Size(places); ++i) {
    observation.places.push_back(PyLong_AsSsize_t(PyList_GetItem(places, i)));
    tensors.push_back(tensorIn(PyList_GetItem(objects, observation.places.back())));
  }
  observation.observer = std::make_unique<OpObserver>(
      places != nullptr ? std::optional<std::span<const at::Tensor>>(tensors) : std::nullopt, mayAsk != 0);
  return noneIf(true);
}

/// True inside an op, None once there is an obstacle, and otherwise false.
PyObject* isInOp(PyObject* /*module*/, PyObject* /*args*/) {
  const OpObserver* observer = observation.observer.get();
  if (observer == nullptr || observer->obstacle()) return noneIf(true);
  return PyBool_FromLong(observer->isInOp() ? 1 : 0);
}

PyObject* noteObstacle(PyObject* /*module*/, PyObject* args) {
  const char* reason = nullptr;
  if (PyArg_ParseTuple(args, "s", &reason) == 0) return nullptr;
  if (observation.observer) observation.observer->noteObstacle(reason);
  return noneIf(true);
}

PyObject* noteCastsDropped(PyObject* /*module*/, PyObject* /*args*/) {
  if (observation.observer) observation.observer->noteCastsDropped();
  return noneIf(true);
}

PyObject* makeScript(PyObject* /*module*/, PyObject* list) {
  std::vector<at::Tensor> outputs = tensorsFrom(list, 0);
  std::unique_ptr<OpScript> script = observation.observer ? observation.observer->finish(outputs) : nullptr;
  if (!script) return noneIf(true);
  Object places(PyList_New(0));
  for (const OpScript::Input& input : script->inputs())
    PyList_Append(places.get(), Object(PyLong_FromSsize_t(observation.places[input.position])).get());
  count(Metric::CapturedCalls);
  auto steps = static_cast<Py_ssize_t>(script->size());
  return Py_BuildValue("ONn", places.get(), toCapsule(std::move(script)), steps);
}

/// Says whether there was an obstacle. Given the name of what was called, it enters that in the event log.
PyObject* endObserving(PyObject* /*module*/, PyObject* args) {
  const char* name = nullptr;
  if (PyArg_ParseTuple(args, "z", &name) == 0) return nullptr;
  std::unique_ptr<OpObserver> observer = std::exchange(observation, {}).observer;
  if (!observer || !observer->obstacle()) return PyBool_FromLong(0);
  const OpObserver::Obstacle& obstacle = observer->obstacle().value();
  if (name != nullptr) TimedEvent event(EventKind::Python, std::string(name) + " " + obstacle.reason, obstacle.source);
  return PyBool_FromLong(1);
}

bool appendTensors(PyObject* list, std::span<const at::Tensor> tensors) {
  return std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    Object item(THPVariable_Wrap(tensor));
    return item && PyList_Append(list, item.get()) == 0;
  });
}

/// Appends the script's outputs to the objects, which start with its inputs. False if it cannot, since an op has given
/// another answer. In a checkpoint's second pass it also takes the list of saved tensors, and how long that will get.
/// In the first pass, it takes the list in which the hook keeps its results and tensors, once that is not empty.
PyObject* replay(PyObject* /*module*/, PyObject* args) {
  PyObject* capsule = nullptr;
  PyObject* objects = nullptr;
  PyObject* saved = nullptr;
  Py_ssize_t toSave = -1;
  if (PyArg_ParseTuple(args, "OO!|O!n", &capsule, &PyList_Type, &objects, &PyList_Type, &saved, &toSave) == 0)
    return nullptr;
  auto* script = inCapsule<OpScript>(capsule);
  if (script == nullptr) return nullptr;
  std::vector<at::Tensor> tensors(script->inputs().size());
  for (Py_ssize_t i = 0; i < std::ssize(tensors); ++i) tensors[i] = tensorIn(PyList_GetItem(objects, i));
  Py_ssize_t first = saved != nullptr ? PyList_Size(saved) : 0;
  auto readSaved = [&] {
    std::vector<at::Tensor> read;
    frontend().exclusively([&] { read = tensorsFrom(saved, first); });
    return read;
  };
  OpScript::Recomputation recomputation{.remaining = toSave - first, .saved = readSaved};
  std::optional<std::vector<at::Tensor>> outputs;
  auto watch = [&] { frontend().exclusively([&] { PyList_Append(saved, Py_None); }); };
  auto readPacked = [&] {
    std::vector<AutogradNodes::Packed> packed;
    frontend().exclusively([&] {
      for (Py_ssize_t i = 1; i + 1 < PyList_Size(saved); i += 2)
        packed.push_back({tensorIn(PyList_GetItem(saved, i + 1)), PyList_GetItem(saved, i)});
    });
    return packed;
  };
  OpScript::Packing packing{watch, readPacked};
  auto run = [&] {
    outputs = script->replay(std::move(tensors), toSave >= 0 ? &recomputation : nullptr,
                             saved != nullptr && toSave < 0 ? &packing : nullptr);
  };
  if (!callTracer(run, torch::translate_exception_to_python)) return nullptr;
  if (!outputs) return PyBool_FromLong(0);
  return appendTensors(objects, *outputs) && appendTensors(saved, recomputation.replayed) ? PyBool_FromLong(1)
                                                                                          : nullptr;
}

std::array methods{
    PyMethodDef{"python_policy", pythonPolicy, METH_NOARGS},
    PyMethodDef{"recorded_ops", recordedOps, METH_NOARGS},
    PyMethodDef{"is_intercepted", isIntercepted, METH_NOARGS},
    PyMethodDef{"make_pattern", makePattern, METH_O},
    PyMethodDef{"match", match, METH_VARARGS},
    PyMethodDef{"hash_layouts", hashLayouts, METH_VARARGS},
    PyMethodDef{"changed_since", changedSince, METH_VARARGS},
    PyMethodDef{"begin_observing", beginObserving, METH_VARARGS},
    PyMethodDef{"is_in_op", isInOp, METH_NOARGS},
    PyMethodDef{"note_obstacle", noteObstacle, METH_VARARGS},
    PyMethodDef{"note_casts_dropped", noteCastsDropped, METH_NOARGS},
    PyMethodDef{"make_script", makeScript, METH_O},
    PyMethodDef{"end_observing", endObserving, METH_VARARGS},
    PyMethodDef{"replay", replay, METH_VARARGS},
    PyMethodDef{},
};

}  // namespace

bool addCalls(PyObject* module) { return PyModule_AddFunctions(module, methods.data()) == 0; }

}  // namespace bide::python
