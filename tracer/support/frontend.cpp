#include "tracer/support/frontend.h"

namespace bide {

std::string SourceLine::str() const { return file != nullptr ? *file + ":" + std::to_string(line) : "an unknown line"; }

FrontendHooks& frontend() {
  static FrontendHooks instance;
  return instance;
}

}  // namespace bide
