add_compile_options(-Wall -Wno-psabi $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

pybind11_add_module(_cpu NO_EXTRAS bindings.cpp aggregate.cpp attention.cpp dense.cpp features.cpp graph.cpp interrupt.cpp isa.cpp
                    layer.cpp)
target_sources(_cpu PRIVATE sampling/bindings.cpp sampling/neighbors.cpp sampling/node2vec.cpp sampling/reach.cpp
                            sampling/table.cpp sampling/walks.cpp)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "The compiler has no OpenMP, so the CPU kernels will use one thread.")
endif()

# One build of the SIMD kernels, in the namespace `name`. Builds are linked from the plainest up, so that an
# inline function which several share comes from the one that runs everywhere.
function(add_instruction_set name vector_bytes)
  if(NOT name IN_LIST FASTGAT_INSTRUCTION_SETS)
    return()
  endif()
  string(TOUPPER ${name} upper)
  set_property(SOURCE isa.cpp APPEND PROPERTY COMPILE_DEFINITIONS FASTGAT_HAS_${upper})
  add_library(${name} OBJECT simd/aggregate.cpp simd/kernels.cpp simd/additive/kernels.cpp
                             simd/dense/kernels.cpp simd/sparse/channels.cpp simd/sparse/kernels.cpp)
  target_compile_definitions(${name} PRIVATE FASTGAT_ISA=${name} FASTGAT_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-strict-aliasing -ftree-vectorize ${ARGN})
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

add_instruction_set(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 32 ${avx2_flags})
  add_instruction_set(avx512 64 ${avx2_flags} -mavx512f -mavx512vl -mavx512bw -mavx512dq)
endif()
