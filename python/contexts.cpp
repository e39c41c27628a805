#include "python/contexts.h"

#include <list>

#include "python/call_tracer.h"
#include "tracer/scope.h"

namespace bide::python {
namespace {

/// The times that context managers have been entered and not yet left. Guarded by the GIL.
template <typename State>
class Entries {
 public:
  static Entries& get() {
    static auto* const kInstance = new Entries;
    return *kInstance;
  }

  void add(const PyObject* manager, State state) { entries_.push_front({manager, currentThread(), std::move(state)}); }

  /// The latest of this thread or else of any, since a generator may be resumed on another thread.
  std::optional<State> take(const PyObject* manager) {
    auto isOwn = [&](const Entry& entry) { return entry.manager == manager && entry.thread == currentThread(); };
    auto found = std::ranges::find_if(entries_, isOwn);
    if (found == entries_.end()) found = std::ranges::find(entries_, manager, &Entry::manager);
    if (found == entries_.end()) {
      PyErr_SetString(PyExc_RuntimeError, "a bide context was left that had not been entered");
      return std::nullopt;
    }
    State state = std::move(found->state);
    entries_.erase(found);
    return state;
  }

 private:
  struct Entry {
    const PyObject* manager;
    ThreadId thread;
    State state;
  };

  std::list<Entry> entries_;
};

struct OpenScope {
  /// Nothing under BIDE_DISABLE.
  std::optional<int64_t> number;
  /// What `_prepare` wants `_finish` to be given.
  Object note;
};

PyObject* enterScope(PyObject* self, PyObject* /*args*/) {
  Object request(PyObject_CallMethod(self, "_prepare", nullptr));
  const char* device = nullptr;
  int policy = 0;
  int check = 0;
  int forBideDevice = 0;
  int standing = 0;
  int onlyReplays = 0;
  PyObject* note = nullptr;
  if (!request || PyArg_ParseTuple(request.get(), "sippppO", &device, &policy, &check, &forBideDevice, &standing,
                                   &onlyReplays, &note) == 0)
    return nullptr;
  std::optional<int64_t> number;
  bool succeeded = callTracer([&] {
    std::optional<Settings> settings = settingsFromEnvironment(
        c10::Device(device).type(), policy < 0 ? std::nullopt : std::optional(static_cast<Policy>(policy)));
    if (!settings) return;
    settings->check = check != 0;
    settings->forBideDevice = forBideDevice != 0;
    settings->standing = standing != 0;
    settings->onlyReplays = onlyReplays != 0;
    number = openScope(*settings);
  });
  if (succeeded) {
    Entries<OpenScope>::get().add(self, {number, Object(Py_NewRef(note))});
  } else if (number) {
    // Showing a warning has raised.
    PyObject* type = nullptr;
    PyObject* value = nullptr;
    PyObject* traceback = nullptr;
    PyErr_Fetch(&type, &value, &traceback);
    if (callTracer([&] { closeScope(*number); })) PyErr_Restore(type, value, traceback);
  }
  return noneIf(succeeded);
}

PyObject* exitScope(PyObject* self, PyObject* args) {
  PyObject* kind = nullptr;
  PyObject* unused = nullptr;
  if (PyArg_ParseTuple(args, "OOO", &kind, &unused, &unused) == 0) return nullptr;
  std::optional<OpenScope> scope = Entries<OpenScope>::get().take(self);
  if (!scope || !scope->number) return noneIf(scope.has_value());
  if (!callTracer([number = *scope->number] { closeScope(number); })) return nullptr;
  return kind == Py_None ? PyObject_CallMethod(self, "_finish", "(O)", scope->note.get()) : noneIf(true);
}

using EagerBlocks = Entries<std::unique_ptr<EagerBlock>>;

PyObject* enterEager(PyObject* self, PyObject* /*args*/) {
  if (!Object(PyObject_CallMethod(self, "_prepare", nullptr))) return nullptr;
  EagerBlocks::get().add(self, std::make_unique<EagerBlock>());
  return noneIf(true);
}

PyObject* exitEager(PyObject* self, PyObject* /*args*/) { return noneIf(EagerBlocks::get().take(self).has_value()); }

PyObject* prepareNothing(PyObject* /*self*/, PyObject* /*args*/) { return noneIf(true); }

std::array scopeMethods{PyMethodDef{"__enter__", enterScope, METH_NOARGS},
                        PyMethodDef{"__exit__", exitScope, METH_VARARGS}, PyMethodDef{}};
std::array eagerMethods{PyMethodDef{"__enter__", enterEager, METH_NOARGS},
                        PyMethodDef{"__exit__", exitEager, METH_VARARGS},
                        PyMethodDef{"_prepare", prepareNothing, METH_NOARGS}, PyMethodDef{}};

bool addType(PyObject* module, const char* name, PyMethodDef* methods) {
  std::array slots{PyType_Slot{Py_tp_methods, methods}, PyType_Slot{}};
  PyType_Spec spec{.name = name, .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, .slots = slots.data()};
  Object type(PyType_FromSpec(&spec));
  return type && PyModule_AddType(module, reinterpret_cast<PyTypeObject*>(type.get())) == 0;
}

}  // namespace

bool addContexts(PyObject* module) {
  return addType(module, "bide._C.Scope", scopeMethods.data()) && addType(module, "bide._C.Eager", eagerMethods.data());
}

}  // namespace bide::python
