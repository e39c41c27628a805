target_sources(bide_torch PRIVATE x.cpp)
