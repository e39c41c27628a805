// For libFuzzer: the reader refuses a file or gives a graph that can be written again, and never crashes or hangs.
#include "codegen/inspect/saved_graph.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer looks it up by name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  bide::Compilation compilation;
  try {
    bide::writeSavedGraph(*bide::readSavedGraph(compilation, std::string(data, size), "input"));
  } catch (const std::runtime_error&) {
    return 0;
  }
  return 0;
}
