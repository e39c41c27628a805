target_sources(bide_torch PRIVATE bide.cpp)
configure_file(bide/bide.h ${BIDE_PACKAGE_DIR}/lib/include/bide/bide.h COPYONLY)
configure_file(BideConfig.cmake.in ${BIDE_PACKAGE_DIR}/lib/cmake/Bide/BideConfig.cmake @ONLY)
