#include "python/pattern.h"

#include <absl/container/flat_hash_set.h>

#include <bit>
#include <span>

#include "python/torch_python.h"
#include "tracer/support/named_tensors.h"

namespace bide::python {
namespace {

using Check = Pattern::Check;
using Operation = Pattern::Operation;

/// A module, its arguments and its keyword arguments.
constexpr Py_ssize_t kRoots = 3;

bool areEqual(PyObject* a, PyObject* b) {
  return a == b || (Py_TYPE(a) == Py_TYPE(b) && PyObject_RichCompareBool(a, b, Py_EQ) == 1);
}

/// An OrderedDict keeps its order apart from the dictionary's, which `move_to_end` does not change.
bool hasOrder(const Check& check, PyObject* dictionary) {
  Object iterator(PyObject_CallFunctionObjArgs(PyTuple_GetItem(check.operand, 2), dictionary, nullptr));
  return iterator && std::ranges::all_of(check.keys, [&](const auto& entry) {
           Object key(PyIter_Next(iterator.get()));
           return key && areEqual(key.get(), entry.first);
         });
}

template <typename Add>
bool addEntries(const Check& check, PyObject* dictionary, Add& add) {
  if (PyDict_Size(dictionary) != std::ssize(check.keys)) return false;
  if (check.number != 0 && !hasOrder(check, dictionary)) return false;
  Py_ssize_t position = 0;
  for (auto [expected, isRead] : check.keys) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    if (PyDict_Next(dictionary, &position, &key, &value) == 0 || !areEqual(key, expected)) return false;
    if (isRead && !add(value)) return false;
  }
  return true;
}

template <typename Add>
bool addItems(const Check& check, PyObject* sequence, Add& add) {
  bool isList = PyList_Check(sequence);
  if ((isList ? PyList_Size(sequence) : PyTuple_Size(sequence)) != check.number) return false;
  for (Py_ssize_t i = 0; i < check.number; ++i) {
    if (!add(isList ? PyList_GetItem(sequence, i) : PyTuple_GetItem(sequence, i))) return false;
  }
  return true;
}

/// What is missing, as an empty slot or cell is, counts as `NotImplemented`.
template <typename Add>
bool addResult(Object result, Add& add) {
  if (!result) PyErr_Clear();
  return add(result ? result.get() : Py_NotImplemented);
}

template <typename Add>
bool holds(const Check& check, std::span<PyObject* const> objects, Add add) {
  PyObject* subject = objects[check.subject];
  switch (check.operation) {
    case Operation::Constant: return add(check.operand);
    case Operation::Item: {
      PyObject* value = PyDict_GetItem(subject, check.operand);
      return value != nullptr && add(value);
    }
    case Operation::Attribute: return addResult(Object(PyObject_GenericGetAttr(subject, check.operand)), add);
    case Operation::Dictionary: return addResult(Object(PyObject_GenericGetDict(subject, nullptr)), add);
    case Operation::Call:
      return addResult(
          Object(PyObject_CallFunctionObjArgs(check.operand, check.number != 0 ? subject : nullptr, nullptr)), add);
    case Operation::Entries: return addEntries(check, subject, add);
    case Operation::Items: return addItems(check, subject, add);
    case Operation::Absent: return PyDict_GetItem(subject, check.operand) == nullptr;
    case Operation::Size: return PyDict_Size(subject) == check.number;
    case Operation::Is: return subject == check.operand;
    case Operation::Equal: return areEqual(subject, check.operand);
    case Operation::Same: return subject == objects[check.number];
    case Operation::Type:
    case Operation::Instance:
    case Operation::Number:
    case Operation::Tensor: break;
  }
  return reinterpret_cast<PyObject*>(Py_TYPE(subject)) == check.operand;
}

bool appendNumber(PyObject* number, std::vector<int64_t>& key) {
  int overflows = 0;
  key.push_back(PyLong_CheckExact(number) ? PyLong_AsLongLongAndOverflow(number, &overflows)
                                          : std::bit_cast<int64_t>(PyFloat_AsDouble(number)));
  return overflows == 0;
}

bool appendTensor(const at::Tensor& tensor, std::vector<int64_t>& key) {
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.key_set().has_any(namedKeys()) ||
      tensor.key_set().has(c10::DispatchKey::Python))
    return false;
  int64_t kind = (tensor.dim() << 32) | (int64_t{tensor.device().index() + 1} << 16) |
                 (static_cast<int64_t>(tensor.scalar_type()) << 1) | int64_t{tensor.requires_grad()};
  key.insert(key.end(), {static_cast<int64_t>(tensor.key_set().raw_repr()), kind});
  key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
  key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  return true;
}

/// Returns how many objects the check adds.
Py_ssize_t parseOperand(Check& check) {
  if (check.operation == Operation::Entries) {
    PyObject* keys = PyTuple_GetItem(check.operand, 0);
    PyObject* read = PyTuple_GetItem(check.operand, 1);
    for (Py_ssize_t i = 0; i < PyTuple_Size(keys); ++i)
      check.keys.emplace_back(PyTuple_GetItem(keys, i), PyTuple_GetItem(read, i) == Py_True);
    check.number = check.keys.size() > 1 && PyTuple_GetItem(check.operand, 2) != Py_None ? 1 : 0;
    return std::ranges::count(check.keys, true, &std::pair<PyObject*, bool>::second);
  }
  if (check.operation == Operation::Items || check.operation == Operation::Size || check.operation == Operation::Same)
    check.number = PyLong_AsSsize_t(check.operand);
  // A getter has no subject.
  if (check.operation == Operation::Call)
    check.number = std::exchange(check.subject, std::max<Py_ssize_t>(check.subject, 0)) >= 0 ? 1 : 0;
  if (check.operation == Operation::Items) return check.number;
  return check.operation < Operation::Entries ? 1 : 0;
}

}  // namespace

std::unique_ptr<Pattern> Pattern::of(PyObject* checks) {
  auto pattern = std::make_unique<Pattern>();
  pattern->source_.reset(PyList_AsTuple(checks));
  if (!pattern->source_) return nullptr;
  pattern->objects_ = kRoots;
  for (Py_ssize_t i = 0; i < PyTuple_Size(pattern->source_.get()); ++i) {
    int operation = 0;
    Check check{};
    if (PyArg_ParseTuple(PyTuple_GetItem(pattern->source_.get(), i), "inO", &operation, &check.subject,
                         &check.operand) == 0)
      return nullptr;
    check.operation = static_cast<Operation>(operation);
    check.firstAdded = pattern->objects_;
    pattern->objects_ += parseOperand(check);
    pattern->instances_ += check.operation == Operation::Instance || check.operation == Operation::Tensor ? 1 : 0;
    pattern->checks_.push_back(std::move(check));
  }
  return pattern;
}

Object Pattern::match(PyObject* roots, std::vector<int64_t>& key) const {
  Object list(PyList_New(objects_));
  if (!list) return nullptr;
  std::vector<PyObject*> objects;
  objects.reserve(objects_);
  auto add = [&](PyObject* object) {
    Py_INCREF(object);
    objects.push_back(object);
    return PyList_SetItem(list.get(), std::ssize(objects) - 1, object) == 0;
  };
  for (Py_ssize_t i = 0; i < kRoots; ++i) add(PyTuple_GetItem(roots, i));
  // Objects that were two must not have become one.
  absl::flat_hash_set<const PyObject*> instances;
  instances.reserve(instances_);
  for (const Check& check : checks_) {
    PyObject* subject = objects[check.subject];
    if (!holds(check, objects, add) || (check.operation == Operation::Number && !appendNumber(subject, key)) ||
        (check.operation == Operation::Tensor && !appendTensor(tensorIn(subject), key)) ||
        ((check.operation == Operation::Instance || check.operation == Operation::Tensor) &&
         !instances.insert(subject).second)) {
      PyErr_Clear();
      return nullptr;
    }
  }
  return list;
}

std::vector<Py_ssize_t> Pattern::changedSince(PyObject* objects) const {
  std::vector<PyObject*> before(objects_);
  for (Py_ssize_t i = 0; i < objects_; ++i) before[i] = PyList_GetItem(objects, i);
  std::vector<Py_ssize_t> changed;
  for (const Check& check : checks_) {
    Py_ssize_t next = check.firstAdded;
    auto isAsBefore = [&](PyObject* object) {
      PyObject* old = before[next++];
      // A getter makes a new object each time.
      bool isValue = PyLong_CheckExact(old) || PyUnicode_CheckExact(old) || PyFrozenSet_CheckExact(old);
      return object == old || (check.operation == Operation::Call && isValue && areEqual(object, old));
    };
    if (!holds(check, before, isAsBefore)) changed.push_back(&check - checks_.data());
    PyErr_Clear();
  }
  return changed;
}

}  // namespace bide::python
