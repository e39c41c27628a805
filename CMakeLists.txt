cmake_minimum_required(VERSION 3.25)
# Bide needs clang, whatever CXX says: pip's backend sets it to Python's own compiler.
if(NOT CMAKE_CXX_COMPILER)
  find_program(CMAKE_C_COMPILER clang-22)
  find_program(CMAKE_CXX_COMPILER clang++-22)
  if(NOT CMAKE_CXX_COMPILER)
    message(FATAL_ERROR "clang 22 is missing: run tools/setup.sh --system, from a checkout of Bide")
  endif()
endif()
project(Bide VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(BIDE_PACKAGE_DIR ${PROJECT_BINARY_DIR}/bide CACHE PATH "The Python package that the libraries go into")
option(BIDE_TESTS "Build the tests, and bide-opt" ON)
list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)

add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers -Wno-deprecated-declarations
                    -ffunction-sections -fdata-sections "SHELL:-Xclang -fno-pch-timestamp")
add_link_options(-fuse-ld=lld LINKER:--gc-sections LINKER:--icf=all)
include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM ${PROJECT_BINARY_DIR})

include(BideCuda)
include(BideMlir)
include(BideTorch)

# The compiler knows MLIR and not PyTorch.
add_subdirectory(ir)
add_subdirectory(passes)
add_subdirectory(codegen)

# These know PyTorch and not MLIR.
add_subdirectory(runtime)
add_subdirectory(tracer)
add_subdirectory(device)
add_subdirectory(api)
add_subdirectory(python)

include(BideInstall)
if(BIDE_TESTS)
  add_subdirectory(tools)
  add_subdirectory(tests)
endif()
