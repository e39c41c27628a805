#include "python/tensor_lists.h"

#include <absl/container/flat_hash_set.h>

#include <array>
#include <cstring>

#include "python/call_tracer.h"
#include "python/torch_python.h"
#include "runtime/base/memory.h"
#include "tracer/ops/op_call.h"
#include "tracer/scope.h"

namespace bide::python {
namespace {

std::vector<const at::Tensor*> tensorsIn(PyObject* list) {
  std::vector<const at::Tensor*> tensors(PyList_Size(list));
  for (Py_ssize_t i = 0; i < std::ssize(tensors); ++i) tensors[i] = &tensorIn(PyList_GetItem(list, i));
  return tensors;
}

/// Whether each is one number on the host, with memory of its own, and all are equal.
bool areEqualCounters(const std::vector<const at::Tensor*>& tensors) {
  absl::flat_hash_set<const void*> addresses(tensors.size());
  return std::ranges::all_of(tensors, [&](const at::Tensor* tensor) {
    return tensor->dim() == 0 && !tensor->is_inference() && LazyStorage::of(storageOf(*tensor)) == nullptr &&
           addresses.insert(tensor->const_data_ptr()).second &&
           std::memcmp(tensor->const_data_ptr(), tensors[0]->const_data_ptr(), tensor->itemsize()) == 0;
  });
}

PyObject* areAlike(PyObject* /*module*/, PyObject* args) {
  PyObject* list = nullptr;
  PyTypeObject* tensorClass = nullptr;
  PyTypeObject* parameterClass = nullptr;
  int areCounters = 0;
  if (PyArg_ParseTuple(args, "O!OOp", &PyList_Type, &list, &tensorClass, &parameterClass, &areCounters) == 0)
    return nullptr;
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    PyTypeObject* type = Py_TYPE(PyList_GetItem(list, i));
    if (type != tensorClass && type != parameterClass) return PyBool_FromLong(0);
  }
  std::vector<const at::Tensor*> tensors = tensorsIn(list);
  bool alike = std::ranges::all_of(tensors, [&](const at::Tensor* tensor) {
    return isPlain(*tensor) && tensor->is_floating_point() && tensor->dtype() == tensors[0]->dtype() &&
           tensor->device() == tensors[0]->device();
  });
  if (alike && areCounters != 0 && !callTracer([&] { alike = areEqualCounters(tensors); })) return nullptr;
  return PyBool_FromLong(alike ? 1 : 0);
}

/// For counters, as if each had had the write that the first has had.
PyObject* copyFirst(PyObject* /*module*/, PyObject* list) {
  std::vector<const at::Tensor*> tensors = tensorsIn(list);
  return noneIf(callTracer([&] {
    const void* first = tensors[0]->mutable_data_ptr();
    for (const at::Tensor* tensor : std::span(tensors).subspan(1)) {
      std::memcpy(tensor->mutable_data_ptr(), first, tensor->itemsize());
      tensor->unsafeGetTensorImpl()->bump_version();
    }
  }));
}

std::array methods{
    PyMethodDef{"are_alike", areAlike, METH_VARARGS},
    PyMethodDef{"copy_first", copyFirst, METH_O},
    PyMethodDef{},
};

}  // namespace

bool addTensorLists(PyObject* module) { return PyModule_AddFunctions(module, methods.data()) == 0; }

}  // namespace bide::python
