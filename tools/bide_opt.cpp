// Runs the compiler's passes on a file, as mlir-opt does.
#include "codegen/interface.h"

int main(int argc, char** argv) { return bide::compiler::optMain(argc, argv); }
