target_sources(bide_torch PRIVATE
  capacity.cpp check_schedule.cpp collective.cpp frame.cpp guarded_copy.cpp partial_product.cpp program.cpp run.cpp
  streams.cpp
  base/eager_op.cpp base/global_op_state.cpp base/host_pool.cpp base/memory.cpp base/metrics.cpp base/parallel.cpp base/placement.cpp
  base/random.cpp base/simulated_streams.cpp base/thread_mode.cpp
  cuda/find_ptxas.cpp
  replay/arena.cpp replay/arena_layout.cpp replay/call_history.cpp replay/memory_plan.cpp replay/piece.cpp
  replay/placed_call.cpp replay/replay.cpp replay/simulated_graph.cpp
  replicate/replicate.cpp)

# Only the toolkit's headers are used: the libraries are opened at run time.
if(BIDE_LIBDEVICE)
  target_sources(bide_torch PRIVATE cuda/cublaslt.cpp cuda/device_graph.cpp cuda/driver.cpp)
  target_include_directories(bide_torch SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
else()
  target_sources(bide_torch PRIVATE cuda/no_cuda.cpp)
endif()

# As PTX, which the driver compiles for whatever card there is, so that no CUDA library is linked.
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cub)
list(TRANSFORM cub PREPEND -isystem)
set(compile_kernels
    ${CMAKE_CXX_COMPILER} -x cuda --cuda-path=${CUDAToolkit_BIN_DIR}/.. --cuda-device-only --cuda-gpu-arch=sm_80
    --cuda-feature=+ptx81 -std=c++20 -O3 -Wall -Wno-unknown-cuda-version -I${PROJECT_SOURCE_DIR} ${cub}
    ${CMAKE_CURRENT_SOURCE_DIR}/replicate/replicate_kernels.cu)
if(BIDE_LIBDEVICE AND NOT BIDE_CUDA_SOURCE)
  execute_process(COMMAND ${compile_kernels} -fsyntax-only RESULT_VARIABLE failed ERROR_VARIABLE reason)
  if(failed)
    message(WARNING "bide.ops.replicate will be slow on a GPU, since clang cannot use this CUDA toolkit:\n${reason}")
  else()
    set(BIDE_CUDA_SOURCE ON CACHE INTERNAL "clang can compile CUDA source")
  endif()
endif()
if(BIDE_CUDA_SOURCE)
  set(ptx ${CMAKE_CURRENT_BINARY_DIR}/replicate_kernels.ptx)
  add_custom_command(OUTPUT ${ptx} DEPENDS replicate/replicate_kernels.cu replicate/replicate_kernels.h
                     COMMAND ${compile_kernels} -S -o ${ptx})
  add_custom_target(replicate_ptx DEPENDS ${ptx})
  add_dependencies(bide_torch replicate_ptx)
  set_source_files_properties(replicate/replicate.cpp TARGET_DIRECTORY bide_torch PROPERTIES OBJECT_DEPENDS ${ptx}
                              COMPILE_DEFINITIONS BIDE_REPLICATE_PTX="${ptx}")
endif()
