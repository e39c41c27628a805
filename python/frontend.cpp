#include "python/frontend.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>

#include "tracer/support/frontend.h"

// Every version of Python exports this, though the stable ABI does not list it.
extern "C" int PyGILState_Check();  // NOLINT(readability-identifier-naming)

namespace bide::python {
namespace {

/// Guarded by the GIL.
struct Files {
  std::vector<std::string> libraryFolders;
  /// Whether each file that has been seen is the user's.
  std::map<std::string, bool, std::less<>> known;
  PyObject* fileAttribute = PyUnicode_InternFromString("co_filename");
  PyObject* callerAttribute = PyUnicode_InternFromString("f_back");
};

Files& files() {
  static auto* const kInstance = new Files;
  return *kInstance;
}

const std::pair<const std::string, bool>* fileOf(PyFrameObject* frame) {
  Object code(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  Object name(PyObject_GetAttr(code.get(), files().fileAttribute));
  Py_ssize_t size = 0;
  const char* text = name ? PyUnicode_AsUTF8AndSize(name.get(), &size) : nullptr;
  if (text == nullptr) return nullptr;
  std::string_view path(text, size);
  auto found = files().known.find(path);
  if (found != files().known.end()) return &*found;
  bool isLibrary =
      std::ranges::any_of(files().libraryFolders, [&](const std::string& folder) { return path.starts_with(folder); });
  return &*files().known.emplace(path, !isLibrary).first;
}

SourceLine findUserLine() {
  SourceLine innermost;
  auto* current = reinterpret_cast<PyObject*>(PyEval_GetFrame());
  Py_IncRef(current);
  for (Object frame(current); frame && frame.get() != Py_None;
       frame.reset(PyObject_GetAttr(frame.get(), files().callerAttribute))) {
    const auto* file = fileOf(reinterpret_cast<PyFrameObject*>(frame.get()));
    if (file == nullptr) break;
    if (!file->second && innermost.file != nullptr) continue;
    innermost = {&file->first, PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(frame.get()))};
    if (file->second) break;
  }
  return innermost;
}

SourceLine currentLine() {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return {};
  PyGILState_STATE gil = PyGILState_Ensure();
  // A collection could run code that calls ops, and the tracer may be locked.
  bool collects = PyGC_Disable() != 0;
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  SourceLine line = findUserLine();
  PyErr_Restore(type, value, traceback);
  if (collects) PyGC_Enable();
  PyGILState_Release(gil);
  return line;
}

void withGil(c10::function_ref<void()> action) {
  if (Py_IsInitialized() == 0) return action();
  auto release = c10::make_scope_exit([gil = PyGILState_Ensure()] { PyGILState_Release(gil); });
  action();
}

}  // namespace

void connectFrontend(std::vector<std::string> libraryFolders) {
  files().libraryFolders = std::move(libraryFolders);
  frontend() = {
      .guardsForks = true,
      .currentLine = currentLine,
      .suspend = []() -> void* {
        return Py_IsInitialized() != 0 && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr;
      },
      .resume =
          [](void* state) {
            if (state != nullptr) PyEval_RestoreThread(static_cast<PyThreadState*>(state));
          },
      .exclusively = withGil,
  };
}

}  // namespace bide::python
