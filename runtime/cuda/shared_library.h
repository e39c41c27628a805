// Functions of NVIDIA's libraries, which are opened at run time so that one build serves machines with and without
// them.
#pragma once

#include <c10/macros/Macros.h>
#include <c10/util/Exception.h>
#include <dlfcn.h>

namespace bide {

template <typename Function>
Function* findFunction(void* library, const char* name) {
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  TORCH_CHECK(function != nullptr, "bide: a CUDA library is missing, or too old to have ", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace bide

/// Declares a member with the name and type of a function of `library`. CUDA's headers map many names to a later
/// version of the function, such as cuMemcpyDtoDAsync_v2, and that is the one that is looked up.
#define BIDE_IMPORT(library, function) \
  decltype(&::function) function = ::bide::findFunction<decltype(::function)>(library, C10_STRINGIZE(function))
