target_sources(bide_compiler_objects PRIVATE
  compilation.cpp pipeline.cpp
  backend/host_jit.cpp backend/llvm_backend.cpp backend/ptxas.cpp backend/simulator.cpp
  backend/packed_rounding.cpp backend/simulated_tensor_cores.cpp
  cache/disk_cache.cpp
  emitters/element_emitter.cpp emitters/kernel_analysis.cpp emitters/memory_access.cpp emitters/philox.cpp
  emitters/sliding_window.cpp emitters/vector_builder.cpp
  emitters/cpu/cpu_emitter.cpp
  emitters/gpu/attention_emitter.cpp emitters/gpu/epilogue.cpp emitters/gpu/gpu_block.cpp emitters/gpu/gpu_emitter.cpp
  emitters/gpu/gpu_function.cpp emitters/gpu/gpu_schedule.cpp emitters/gpu/matmul_emitter.cpp emitters/gpu/warp_mma.cpp
  emitters/gpu/bins_emitter.cpp emitters/gpu/warpgroup_emitter.cpp
  import/import_trace.cpp import/origins.cpp import/type_conversion.cpp
  inspect/inspect.cpp inspect/opt_main.cpp inspect/plan_report.cpp inspect/saved_graph.cpp
  lowering/lower.cpp lowering/lower_atomics.cpp lowering/lower_math.cpp lowering/simulate_gpu.cpp
  plan/batching.cpp plan/build_plan.cpp plan/kernel_set.cpp plan/plan_cache.cpp plan/progress.cpp)

if(BIDE_LIBDEVICE)
  set_source_files_properties(backend/llvm_backend.cpp TARGET_DIRECTORY bide_compiler_objects
                              PROPERTIES COMPILE_DEFINITIONS BIDE_LIBDEVICE="${BIDE_LIBDEVICE}")
endif()
