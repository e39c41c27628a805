cmake_minimum_required(VERSION 3.25)
project(FitSine CXX)

find_package(Bide REQUIRED)
add_executable(fit_sine fit_sine.cpp)
target_link_libraries(fit_sine PRIVATE Bide::Bide)
