target_sources(bide_torch PRIVATE ambient.cpp eager_op.cpp gpu.cpp guarded_copy.cpp host_pool.cpp memory.cpp metrics.cpp
                                  program.cpp random.cpp run.cpp)
