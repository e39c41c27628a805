// Loads object code into this process.
#pragma once

#include <string>

#include "codegen/interface.h"

namespace bide {

/// Whether generated code can call this function of the math libraries.
bool hostHasSymbol(const std::string& name);
/// Sets the kernel's function, which lives as long as its `code`.
void loadObject(const std::string& object, compiler::Kernel& kernel);

}  // namespace bide
