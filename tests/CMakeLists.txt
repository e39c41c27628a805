find_package(GTest CONFIG QUIET)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "GoogleTest is missing: apt-get install libgtest-dev")
endif()
find_program(BIDE_PTXAS ptxas HINTS ${CUDAToolkit_BIN_DIR})
if(BIDE_LIBDEVICE AND BIDE_PTXAS)
  set(ptxas ${BIDE_PTXAS})
endif()

add_executable(bide_compiler_tests
  unit/ir/expr_test.cpp unit/codegen/graph_test.cpp unit/codegen/indexing_test.cpp unit/codegen/interpreter.cpp
  unit/codegen/pointwise_test.cpp unit/codegen/ptxas_test.cpp unit/codegen/random_graph_test.cpp
  unit/codegen/reduction_test.cpp unit/codegen/views_test.cpp)
target_compile_definitions(bide_compiler_tests PRIVATE BIDE_PTXAS="${ptxas}")
# The tests' time goes into the kernels that they generate, so optimizing them would only slow the build.
target_compile_options(bide_compiler_tests PRIVATE -O0)
target_link_libraries(bide_compiler_tests PRIVATE bide_compiler_objects GTest::gtest_main)

# Only `make fuzz` instruments the compiler, so that the search is guided.
add_executable(bide_fuzzer fuzz/saved_graph_fuzzer.cpp)
target_compile_options(bide_fuzzer PRIVATE -fsanitize=fuzzer)
target_link_libraries(bide_fuzzer PRIVATE bide_compiler_objects -fsanitize=fuzzer)

add_executable(bide_runtime_tests unit/runtime/program_test.cpp unit/runtime/schedule_test.cpp)
target_compile_options(bide_runtime_tests PRIVATE -O0)
target_link_libraries(bide_runtime_tests PRIVATE bide_torch bide_compiler GTest::gtest_main ${CMAKE_DL_LIBS})

add_executable(bide_tracer_tests
  unit/tracer/call_key_test.cpp unit/tracer/compile_failure_test.cpp unit/tracer/graph_builder_test.cpp
  unit/tracer/loops_test.cpp unit/tracer/overlap_test.cpp
  unit/tracer/policy_test.cpp unit/tracer/shape_rule_test.cpp unit/tracer/symbolic_sizes_test.cpp)
target_compile_options(bide_tracer_tests PRIVATE -O0)
target_precompile_headers(bide_tracer_tests PRIVATE ${PROJECT_SOURCE_DIR}/cmake/torch_precompiled.h)
target_link_libraries(bide_tracer_tests PRIVATE bide_torch bide_compiler absl::flat_hash_map absl::strings GTest::gtest_main)

# irdump is installed beside the interpreter.
cmake_path(GET Python_EXECUTABLE PARENT_PATH python_scripts)
configure_file(lit/lit.cfg.py.in lit/lit.cfg.py @ONLY)
