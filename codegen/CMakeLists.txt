target_sources(bide_compiler_objects PRIVATE
  batching.cpp build_plan.cpp compilation.cpp cpu_emitter.cpp disk_cache.cpp elements.cpp gpu_block.cpp
  gpu_emitter.cpp gpu_schedule.cpp host_jit.cpp import_trace.cpp inspect.cpp kernel_analysis.cpp kernel_set.cpp
  lanes.cpp llvm_backend.cpp lower.cpp lower_atomics.cpp lower_math.cpp memory_access.cpp opt_main.cpp origins.cpp
  philox.cpp pipeline.cpp plan_cache.cpp plan_report.cpp progress.cpp ptxas.cpp
  saved_graph.cpp simulator.cpp sizes.cpp sliding_window.cpp)

if(BIDE_LIBDEVICE)
  set_source_files_properties(llvm_backend.cpp TARGET_DIRECTORY bide_compiler_objects
                              PROPERTIES COMPILE_DEFINITIONS BIDE_LIBDEVICE="${BIDE_LIBDEVICE}")
endif()
