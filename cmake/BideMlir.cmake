# Finds MLIR, arranges to link it statically, and defines the compiler library that ir, passes and codegen add to.
find_package(MLIR 22.1 CONFIG QUIET HINTS /usr/lib/llvm-22/lib/cmake/mlir)
if(NOT MLIR_FOUND)
  message(FATAL_ERROR "MLIR 22 is missing: apt-get install libmlir-22-dev llvm-22-dev mlir-22-tools")
endif()
list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})

# Debian's MLIR archives depend on the shared libLLVM, which a wheel cannot rely on.
llvm_map_components_to_libnames(BIDE_LLVM_LIBRARIES core support passes linker bitreader orcjit native
                                nvptxcodegen nvptxdesc nvptxinfo frontendopenmp)
foreach(target IN LISTS MLIR_EXPORTED_TARGETS)
  get_target_property(libraries ${target} INTERFACE_LINK_LIBRARIES)
  if("LLVM" IN_LIST libraries)
    list(REMOVE_ITEM libraries LLVM)
    set_target_properties(${target} PROPERTIES INTERFACE_LINK_LIBRARIES "${libraries};${BIDE_LLVM_LIBRARIES}")
  endif()
endforeach()
set_target_properties(LLVMSupport PROPERTIES INTERFACE_LINK_LIBRARIES "LLVMDemangle;libz.a;libzstd.a")

find_program(BIDE_TBLGEN mlir-tblgen HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)

# The objects are kept apart from the shared library so that unit tests can reach what it does not export.
add_library(bide_compiler_objects OBJECT)
target_include_directories(bide_compiler_objects SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS})
target_precompile_headers(bide_compiler_objects PRIVATE ${PROJECT_SOURCE_DIR}/cmake/mlir_precompiled.h)
target_link_libraries(bide_compiler_objects PUBLIC
  MLIRArithDialect MLIRArithToLLVM MLIRArithTransforms MLIRBuiltinToLLVMIRTranslation MLIRControlFlowToLLVM
  MLIRFuncDialect MLIRLLVMToLLVMIRTranslation MLIRMathDialect MLIRMathToLLVM MLIRNVVMDialect
  MLIRNVVMToLLVMIRTranslation MLIROptLib MLIRParser MLIRPass MLIRSCFToControlFlow MLIRTargetLLVMIRExport
  MLIRTransforms MLIRUBToLLVM ${BIDE_LLVM_LIBRARIES})

add_library(bide_compiler SHARED)
target_link_libraries(bide_compiler PRIVATE bide_compiler_objects)
target_link_options(bide_compiler PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/compiler.exports
                    LINKER:--no-undefined)
set_target_properties(bide_compiler PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${BIDE_PACKAGE_DIR}/lib
                      LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/compiler.exports)

# bide_tablegen(<file.td> <output> <mlir-tblgen flags>...)
function(bide_tablegen source output)
  set(path ${CMAKE_CURRENT_BINARY_DIR}/${output})
  file(GLOB sources ${CMAKE_CURRENT_SOURCE_DIR}/*.td)
  add_custom_command(OUTPUT ${path} DEPENDS ${sources}
    COMMAND ${BIDE_TBLGEN} ${ARGN} -I ${PROJECT_SOURCE_DIR} -I ${LLVM_INCLUDE_DIRS} --write-if-changed
            ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${path})
  add_custom_target(generate_${output} DEPENDS ${path})
  add_dependencies(bide_compiler_objects generate_${output})
endfunction()
