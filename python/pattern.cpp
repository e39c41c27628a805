#include "python/pattern.h"

#include <c10/util/ScopeExit.h>

#include <bit>

#include "python/torch_python.h"
#include "tracer/support/named_tensors.h"

namespace bide::python {
namespace {

using Check = Pattern::Check;
using Operation = Pattern::Operation;

/// A module, its arguments and its keyword arguments.
constexpr int32_t kRoots = 3;
/// For the memos of one pattern: about 20 MB.
constexpr size_t kMaxRememberedChecks = 1'000'000;
/// Most of a match is spent waiting for objects to come from memory.
constexpr size_t kPrefetchDistance = 24;
constexpr size_t kUsualLayoutWords = 32;

/// Up to Python 3.12, every change gives a dictionary a number that no other has had (PEP 509). Zero for later ones.
uint64_t versionOf(PyObject* dictionary) {
  struct Header {
    PyObject object;
    Py_ssize_t size;
    uint64_t version;
  };
  static const bool kHasVersions = [] {
    std::string_view python = Py_GetVersion();
    return python.starts_with("3.10.") || python.starts_with("3.11.") || python.starts_with("3.12.");
  }();
  return kHasVersions ? reinterpret_cast<const Header*>(dictionary)->version : 0;
}

/// Whether the check looks at nothing but a dictionary's contents, and takes longer than a look at its version.
bool looksUp(const Check& check) {
  return check.operation == Operation::Item || check.operation == Operation::Absent ||
         (check.operation == Operation::Entries && check.number != 0 && !check.isOrdered);
}

bool areEqual(PyObject* a, PyObject* b) {
  return a == b || (Py_TYPE(a) == Py_TYPE(b) && PyObject_RichCompareBool(a, b, Py_EQ) == 1);
}

/// An OrderedDict keeps its order apart from the dictionary's, which `move_to_end` does not change.
bool hasOrder(const Check& check, PyObject* dictionary) {
  Object iterator(PyObject_CallFunctionObjArgs(PyTuple_GetItem(check.operand, 2), dictionary, nullptr));
  return iterator && std::ranges::all_of(*check.keys, [&](const auto& entry) {
           Object key(PyIter_Next(iterator.get()));
           return key && areEqual(key.get(), entry.first);
         });
}

template <typename Add>
bool addEntries(const Check& check, PyObject* dictionary, Add& add) {
  if (PyDict_Size(dictionary) != check.number) return false;
  if (check.number == 0) return true;
  if (check.isOrdered && !hasOrder(check, dictionary)) return false;
  Py_ssize_t position = 0;
  for (auto [expected, isRead] : *check.keys) {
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
Object orMissing(PyObject* result) {
  if (result == nullptr) PyErr_Clear();
  return Object(result != nullptr ? result : Py_NewRef(Py_NotImplemented));
}

/// `made` keeps the objects alive that only the check may refer to.
template <typename Add>
bool holds(const Check& check, std::span<PyObject* const> objects, std::vector<Object>& made, Add add) {
  auto addResult = [&](PyObject* result) { return add(made.emplace_back(orMissing(result)).get()); };
  PyObject* subject = objects[check.subject];
  switch (check.operation) {
    case Operation::Constant: return add(check.operand);
    case Operation::Item: {
      PyObject* value = PyDict_GetItem(subject, check.operand);
      return value != nullptr && add(value);
    }
    case Operation::Attribute: return addResult(PyObject_GenericGetAttr(subject, check.operand));
    case Operation::Dictionary: return addResult(PyObject_GenericGetDict(subject, nullptr));
    case Operation::Call:
      return addResult(PyObject_CallFunctionObjArgs(check.operand, check.number != 0 ? subject : nullptr, nullptr));
    case Operation::Entries: return addEntries(check, subject, add);
    case Operation::Items: return addItems(check, subject, add);
    case Operation::Absent: return PyDict_GetItem(subject, check.operand) == nullptr;
    case Operation::Size: return PyObject_Size(subject) == check.number;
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
      tensor.key_set().has(c10::DispatchKey::Python) || tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
    return false;
  int64_t kind = (tensor.dim() << 32) | (int64_t{tensor.device().index() + 1} << 16) |
                 (static_cast<int64_t>(tensor.scalar_type()) << 1) | int64_t{tensor.requires_grad()};
  key.insert(key.end(), {static_cast<int64_t>(tensor.key_set().raw_repr()), kind});
  key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
  key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  return true;
}

/// Returns how many objects the check adds.
int32_t parseOperand(Check& check) {
  if (check.operation == Operation::Entries) {
    PyObject* keys = PyTuple_GetItem(check.operand, 0);
    PyObject* read = PyTuple_GetItem(check.operand, 1);
    check.number = static_cast<int32_t>(PyTuple_Size(keys));
    check.keys = std::make_unique<std::vector<std::pair<PyObject*, bool>>>();
    for (Py_ssize_t i = 0; i < check.number; ++i)
      check.keys->emplace_back(PyTuple_GetItem(keys, i), PyTuple_GetItem(read, i) == Py_True);
    check.isOrdered = check.number > 1 && PyTuple_GetItem(check.operand, 2) != Py_None;
    return static_cast<int32_t>(std::ranges::count(*check.keys, true, &std::pair<PyObject*, bool>::second));
  }
  if (check.operation == Operation::Items || check.operation == Operation::Size || check.operation == Operation::Same)
    check.number = static_cast<int32_t>(PyLong_AsLong(check.operand));
  // A getter has no subject.
  if (check.operation == Operation::Call)
    check.number = std::exchange(check.subject, std::max(check.subject, 0)) >= 0 ? 1 : 0;
  if (check.operation == Operation::Items) return check.number;
  return check.operation < Operation::Entries ? 1 : 0;
}

}  // namespace

size_t hashOfLayouts(PyObject* arguments, PyObject* keywords, PyObject* tensorClass) {
  std::vector<int64_t> words;
  words.reserve(kUsualLayoutWords);
  auto add = [&](PyObject* value) {
    if (reinterpret_cast<PyObject*>(Py_TYPE(value)) == tensorClass) appendTensor(tensorIn(value), words);
  };
  for (Py_ssize_t i = 0; i < PyTuple_Size(arguments); ++i) add(PyTuple_GetItem(arguments, i));
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(keywords, &position, nullptr, &value) != 0;) add(value);
  return absl::HashOf(words);
}

std::unique_ptr<Pattern> Pattern::of(PyObject* checks) {
  auto pattern = std::make_unique<Pattern>();
  pattern->source_.reset(PyList_AsTuple(checks));
  if (!pattern->source_) return nullptr;
  pattern->objects_ = kRoots;
  for (Py_ssize_t i = 0; i < PyTuple_Size(pattern->source_.get()); ++i) {
    int operation = 0;
    Check check{};
    if (PyArg_ParseTuple(PyTuple_GetItem(pattern->source_.get(), i), "iiO", &operation, &check.subject,
                         &check.operand) == 0)
      return nullptr;
    check.operation = static_cast<Operation>(operation);
    check.firstAdded = pattern->objects_;
    pattern->objects_ += parseOperand(check);
    if (check.operation == Operation::Instance || check.operation == Operation::Tensor)
      pattern->instances_.push_back(check.subject);
    if (check.operation == Operation::Call && check.number == 0) pattern->getters_.push_back(check.operand);
    pattern->checks_.push_back(std::move(check));
  }
  return pattern;
}

bool Pattern::runChecks(Memo& memo, std::span<const Object> settings, std::vector<Object>& made,
                        std::vector<int64_t>& key) const {
  std::span<PyObject*> objects = memo.objects;
  auto setting = settings.begin();
  for (size_t i = 0; i < checks_.size(); ++i) {
    const Check& check = checks_[i];
    if (i + kPrefetchDistance < checks_.size()) __builtin_prefetch(objects[checks_[i + kPrefetchDistance].subject]);
    if (check.operation == Operation::Call && check.number == 0) {
      objects[check.firstAdded] = setting++->get();
      continue;
    }
    PyObject* subject = objects[check.subject];
    uint64_t version = looksUp(check) ? versionOf(subject) : 0;
    if (version != 0 && std::exchange(memo.versions[i], version) == version) continue;
    auto add = [next = objects.begin() + check.firstAdded](PyObject* object) mutable {
      *next++ = object;
      return true;
    };
    if (!holds(check, objects, made, add) || (check.operation == Operation::Number && !appendNumber(subject, key)) ||
        (check.operation == Operation::Tensor && !appendTensor(tensorIn(subject), key))) {
      memo.versions[i] = 0;
      PyErr_Clear();
      return false;
    }
  }
  return true;
}

bool Pattern::areDistinct(Memo& memo) const {
  std::vector<size_t> changed;
  for (size_t i = 0; i < instances_.size(); ++i) {
    if (memo.instances[i] == memo.objects[instances_[i]]) continue;
    memo.distinct.erase(std::exchange(memo.instances[i], nullptr));
    changed.push_back(i);
  }
  return std::ranges::all_of(changed, [&](size_t i) {
    bool isNew = memo.distinct.insert(memo.objects[instances_[i]]).second;
    if (isNew) memo.instances[i] = memo.objects[instances_[i]];
    return isNew;
  });
}

Object Pattern::match(PyObject* roots, std::vector<int64_t>& key, Use use) {
  // From the first check on, no Python may run, in this thread or another: it could free what is borrowed.
  std::vector<Object> settings;
  for (PyObject* getter : getters_) settings.push_back(orMissing(PyObject_CallNoArgs(getter)));
  std::vector<Object> made;
  auto restore = c10::make_scope_exit([collects = PyGC_Disable() != 0] {
    if (collects) PyGC_Enable();
  });

  if (memos_.size() * checks_.size() > kMaxRememberedChecks) memos_.clear();
  PyObject* module = PyTuple_GetItem(roots, 0);
  std::unique_ptr<Memo> memo = std::move(memos_[module]);
  if (!memo) {
    memo = std::make_unique<Memo>(std::vector<PyObject*>(objects_), std::vector<uint64_t>(checks_.size()),
                                  std::vector<PyObject*>(instances_.size()));
  }
  for (int32_t i = 0; i < kRoots; ++i) memo->objects[i] = PyTuple_GetItem(roots, i);
  Object result = runChecks(*memo, settings, made, key) && areDistinct(*memo) ? use(memo->objects) : nullptr;
  memos_[module] = std::move(memo);
  return result;
}

std::vector<Py_ssize_t> Pattern::changedSince(PyObject* objects) const {
  std::vector<PyObject*> before(objects_);
  for (Py_ssize_t i = 0; i < objects_; ++i) before[i] = PyList_GetItem(objects, i);
  std::vector<Py_ssize_t> changed;
  std::vector<Object> made;
  for (const Check& check : checks_) {
    Py_ssize_t next = check.firstAdded;
    auto isAsBefore = [&](PyObject* object) {
      PyObject* old = before[next++];
      // A getter makes a new object each time.
      bool isValue = PyLong_CheckExact(old) || PyUnicode_CheckExact(old) || PyFrozenSet_CheckExact(old);
      return object == old || (check.operation == Operation::Call && isValue && areEqual(object, old));
    };
    if (!holds(check, before, made, isAsBefore)) changed.push_back(&check - checks_.data());
    PyErr_Clear();
  }
  return changed;
}

}  // namespace bide::python
