target_sources(bide_torch PRIVATE autocast.cpp backing.cpp composites.cpp device.cpp forwarding.cpp storage.cpp)
