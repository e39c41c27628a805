# Sets BIDE_LIBDEVICE if there is a CUDA toolkit. Without one, Bide is built for the CPU alone.
find_package(CUDAToolkit 12 QUIET)
find_file(BIDE_CUBLASLT_HEADER cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(CUDAToolkit_FOUND AND BIDE_CUBLASLT_HEADER)
  find_file(BIDE_LIBDEVICE libdevice.10.bc HINTS ${CUDAToolkit_LIBRARY_ROOT} ${CUDAToolkit_BIN_DIR}/.. /usr/lib/cuda
            PATH_SUFFIXES nvvm/libdevice)
endif()
if(NOT BIDE_LIBDEVICE)
  message(NOTICE "No CUDA toolkit with cuBLAS, so building for the CPU alone. Get it at "
                 "https://developer.nvidia.com/cuda-downloads")
endif()
