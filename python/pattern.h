// Checks that all that a call of a module reads is as it was when the call was observed. `bide._calls.pattern` writes
// the checks. Each looks at one object, and may add those that it holds to the list of objects.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <span>

#include <c10/util/FunctionRef.h>

#include "python/frontend.h"

namespace bide::python {

class Pattern {
 public:
  /// From a list of (operation, subject, operand). Null if an exception has been set.
  static std::unique_ptr<Pattern> of(PyObject* checks);

  /// Given the objects, which start with the tuple `roots`. They are borrowed, so it must not run Python.
  using Use = c10::function_ref<Object(std::span<PyObject* const> objects)>;
  /// What `use` returns, or null. The numbers among the objects, and the layouts of the tensors, are added to `key`.
  Object match(PyObject* roots, std::vector<int64_t>& key, Use use);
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
    bool isOrdered = false;
    int32_t subject;
    int32_t number = 0;
    int32_t firstAdded = 0;
    /// Borrowed from `source_`.
    PyObject* operand;
    /// A dictionary's keys, and whether each one's value is added.
    std::unique_ptr<std::vector<std::pair<PyObject*, bool>>> keys;
  };

 private:
  /// What one module's last match found. It holds no references, so an address is used only once it is found again.
  struct Memo {
    std::vector<PyObject*> objects;
    /// For each check of a dictionary, the version that passed it.
    std::vector<uint64_t> versions;
    /// The objects at `instances_`, and the same as a set.
    std::vector<PyObject*> instances;
    absl::flat_hash_set<const PyObject*> distinct;
  };

  bool runChecks(Memo& memo, std::span<const Object> settings, std::vector<Object>& made,
                 std::vector<int64_t>& key) const;
  /// Objects that were two must not have become one.
  bool areDistinct(Memo& memo) const;

  Object source_;
  std::vector<Check> checks_;
  int32_t objects_ = 0;
  std::vector<int32_t> instances_;
  /// The functions of the calls that have no subject.
  std::vector<PyObject*> getters_;
  absl::flat_hash_map<const PyObject*, std::unique_ptr<Memo>> memos_;
};

/// A hash of the layouts of the tensors in a call's arguments, whose class is `tensorClass`. It is far cheaper than a
/// match, and calls that differ in it cannot have one key.
size_t hashOfLayouts(PyObject* arguments, PyObject* keywords, PyObject* tensorClass);

}  // namespace bide::python
