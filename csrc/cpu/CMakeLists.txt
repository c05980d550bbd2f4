if(MSVC)
  message(FATAL_ERROR "The CPU kernels use the vector extensions of GCC and Clang. Set CXX to clang++ (not clang-cl).")
endif()

add_compile_options(-Wall -Wno-psabi $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

pybind11_add_module(_cpu NO_EXTRAS bindings.cpp aggregate.cpp attention.cpp dense.cpp features.cpp graph.cpp interrupt.cpp isa.cpp
                    products.cpp layer/bindings.cpp layer/layer.cpp)
target_sources(_cpu PRIVATE sampling/bindings.cpp sampling/neighbors.cpp sampling/node2vec.cpp sampling/reach.cpp
                            sampling/table.cpp sampling/walks.cpp)
target_sources(_cpu PRIVATE team.cpp threads.cpp)
target_sources(_cpu PRIVATE program/bindings.cpp program/sweep.cpp)

# pybind11 takes longer to compile than the files that use it, so they are compiled as one.
set_target_properties(_cpu PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(bindings.cpp interrupt.cpp layer/bindings.cpp program/bindings.cpp sampling/bindings.cpp
                            PROPERTIES UNITY_GROUP python)

find_package(Threads REQUIRED)
target_link_libraries(_cpu PRIVATE Threads::Threads)
if(MINGW)
  # Python does not search the PATH for the libraries of a module, so it would not find the compiler's.
  target_link_options(_cpu PRIVATE -static)
endif()

include(CheckCXXSourceCompiles)
function(check_macros result condition)
  set(CMAKE_REQUIRED_FLAGS ${ARGN})
  check_cxx_source_compiles("#if ${condition}\nint main() {}\n#else\n#error\n#endif" ${result})
endfunction()

# The compiler is asked, because on a Mac its target need not be the machine's processor.
check_macros(is_x86 __x86_64__)
if(FASTGAT_INSTRUCTION_SETS STREQUAL native)
  set(FASTGAT_INSTRUCTION_SETS baseline)
  if(is_x86)
    check_macros(runs_avx2 "__AVX2__ && __FMA__ && __F16C__" -march=native)
    check_macros(runs_avx512 "__AVX512VL__ && __AVX512BW__ && __AVX512DQ__" -march=native)
  endif()
  if(runs_avx512)
    set(FASTGAT_INSTRUCTION_SETS avx512)
  elseif(runs_avx2)
    set(FASTGAT_INSTRUCTION_SETS avx2)
  endif()
endif()

# One build of the SIMD kernels, in the namespace `name`. Builds are linked from the plainest up, so that an
# inline function which several share comes from the one that runs everywhere.
function(add_instruction_set name vector_bytes)
  if(NOT name IN_LIST FASTGAT_INSTRUCTION_SETS)
    return()
  endif()
  string(TOUPPER ${name} upper)
  set_property(SOURCE isa.cpp APPEND PROPERTY COMPILE_DEFINITIONS FASTGAT_HAS_${upper})
  add_library(${name} OBJECT simd/aggregate.cpp simd/kernels.cpp simd/products.cpp simd/additive/kernels.cpp
                             simd/dense/kernels.cpp simd/sparse/channels.cpp simd/sparse/kernels.cpp)
  target_sources(${name} PRIVATE simd/program/interpreter.cpp)
  target_compile_definitions(${name} PRIVATE FASTGAT_ISA=${name} FASTGAT_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-strict-aliasing -ftree-vectorize ${ARGN})
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

add_instruction_set(baseline 16)
if(is_x86)
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 32 ${avx2_flags})
  add_instruction_set(avx512 64 ${avx2_flags} -mavx512f -mavx512vl -mavx512bw -mavx512dq)
endif()
