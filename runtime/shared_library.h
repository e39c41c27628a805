// Functions of NVIDIA's libraries. Those are opened at run time, so that one build serves machines with and without
// them.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>

namespace bide {

/// One that returns a status. Handles are pointers, and enumerations are ints.
template <typename... Arguments>
class LibraryFunction {
 public:
  LibraryFunction(void* library, const char* name)
      : name_(name),
        function_(reinterpret_cast<int (*)(Arguments...)>(library != nullptr ? dlsym(library, name) : nullptr)) {
    TORCH_CHECK(function_ != nullptr, "bide: a CUDA library is missing, or too old to have ", name);
  }

  int attempt(Arguments... arguments) const { return function_(arguments...); }

 protected:
  const char* name_;

 private:
  int (*function_)(Arguments...);
};

}  // namespace bide
