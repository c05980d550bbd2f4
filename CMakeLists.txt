cmake_minimum_required(VERSION 3.24)
project(fastgat LANGUAGES CXX)

option(FASTGAT_CPU "Build the CPU kernels and the samplers" ON)
option(FASTGAT_CUDA "Build the CUDA kernels, with nvcc" OFF)
option(FASTGAT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
set(FASTGAT_INSTRUCTION_SETS baseline avx2 avx512
    CACHE STRING "Builds of the SIMD kernels, or `native` for the best that this processor runs")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # or pybind11 spends time trying it out
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)
if(FASTGAT_SANITIZE)
  # At -Og, GCC warns of its own intrinsics.
  add_compile_options(-Og -g1 -Wno-uninitialized -fsanitize=address,undefined -fno-sanitize-recover=all)
  # These shorten the build. Undefined behaviour shows as ASan's report of an ILL, with its line.
  add_compile_options(-fsanitize-undefined-trap-on-error --param=asan-instrumentation-with-call-threshold=0)
  add_link_options(-fsanitize=address,undefined)
endif()

if(FASTGAT_CPU)
  add_subdirectory(csrc/cpu)
endif()
if(FASTGAT_CUDA)
  add_subdirectory(csrc/cuda)
endif()
