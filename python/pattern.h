// Checks that all that a call of a module reads is as it was when the call was observed. `bide._calls.pattern` writes
// the checks. Each looks at one object, and may add those that it holds to the list of objects.
#pragma once

#include <optional>

#include "python/frontend.h"

namespace bide::python {

class Pattern {
 public:
  /// From a list of (operation, subject, operand). Null if an exception has been set.
  static std::unique_ptr<Pattern> of(PyObject* checks);

  /// The list of objects, which starts with the tuple `roots`, or null. The numbers among them, and the layouts of the
  /// tensors, are added to `key`.
  Object match(PyObject* roots, std::vector<int64_t>& key) const;
  /// The checks that no longer hold, or that would now add other objects than they did to that list.
  std::vector<Py_ssize_t> changedSince(PyObject* objects) const;

  /// In the order of `Operation` in Python.
  enum class Operation : uint8_t {
    Constant,
    Item,
    Attribute,
    Dictionary,
    Call,
    Entries,
    Items,
    Absent,
    Size,
    Is,
    Equal,
    Same,
    Type,
    Instance,
    Number,
    Tensor,
  };
  struct Check {
    Operation operation;
    Py_ssize_t subject;
    /// These are borrowed from `source_`.
    PyObject* operand;
    Py_ssize_t number = 0;
    /// A dictionary's keys, and whether each one's value is added.
    std::vector<std::pair<PyObject*, bool>> keys;
    Py_ssize_t firstAdded = 0;
  };

 private:
  Object source_;
  std::vector<Check> checks_;
  Py_ssize_t objects_ = 0;
  size_t instances_ = 0;
};

}  // namespace bide::python
