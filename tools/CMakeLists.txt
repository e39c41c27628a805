add_executable(bide-opt bide_opt.cpp)
target_link_libraries(bide-opt PRIVATE bide_compiler)
