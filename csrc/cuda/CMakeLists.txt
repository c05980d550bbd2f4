if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 90-virtual)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
  message(FATAL_ERROR "The CUDA kernels need nvcc 11.8 or later, found ${CMAKE_CUDA_COMPILER_VERSION}.")
endif()

include(options.cmake)

# One file for each pass, the slowest to compile first, so that cores share the work evenly.
pybind11_add_module(_cuda NO_EXTRAS sources.cu targets.cu forward.cu aggregate.cu weights.cu
  edge_features.cu masks.cu graph.cu bindings.cpp)
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY Static)
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(bindings.cpp PROPERTIES
  COMPILE_DEFINITIONS FASTGAT_ARCHITECTURES="${architectures}"
  INCLUDE_DIRECTORIES "${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}")
# Backward recomputes the scores, and must round them as forward did: no contraction that the source lacks.
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
# Keeps this copy of the CUDA runtime apart from torch's, which may be another version.
target_link_options(_cuda PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
