# The CUDA module for the host. tests/cuda/emulate.py builds and runs it.
cmake_minimum_required(VERSION 3.24)
project(fastgat_cuda_emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

get_filename_component(csrc ../../../csrc ABSOLUTE)
include(${csrc}/cuda/options.cmake)
include_directories(. ${csrc})
# A shadow stack would stop the scheduler's jumps between fibers.
add_compile_options(-Wall -Wno-unknown-pragmas -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE
  $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-fcf-protection=none>)

option(FASTGAT_SANITIZE "Use ASan and UBSan, and grids so small that small problems overflow them" ON)
if(FASTGAT_SANITIZE)
  add_compile_options(-g1)
  add_compile_definitions(EMULATOR_SMALL_GRIDS)
  add_link_options(-fsanitize=address,undefined)
  set(kernel_options -Og -fsanitize=address,undefined -fno-sanitize-recover=all)
else()
  add_compile_options(-O1)
  add_compile_definitions(NDEBUG)
endif()

add_library(scheduler OBJECT scheduler.cpp)
target_compile_options(scheduler PRIVATE -O2)

file(GLOB kernels CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
set_source_files_properties(${kernels} planted.cpp PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${kernel_options}")
pybind11_add_module(_cuda NO_EXTRAS ${kernels} ${csrc}/cuda/bindings.cpp)
target_compile_definitions(_cuda PRIVATE FASTGAT_ARCHITECTURES="")
target_link_libraries(_cuda PRIVATE scheduler)

add_executable(planted planted.cpp)
target_link_libraries(planted PRIVATE scheduler)
