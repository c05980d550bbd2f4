# What `make gpu-check` sweeps. layout.cuh and fastgat/graph/plan.py say what each one trades.
set(FASTGAT_CUDA_BLOCK 128 CACHE STRING "Threads in a block: a multiple of 32, up to 1024")
set(FASTGAT_CUDA_CHUNK 64 CACHE STRING "The fewest edges in a chunk of a hub")
set(FASTGAT_CUDA_IN_FLIGHT 4 CACHE STRING "Edges whose loads a thread starts together: 2, 4 or 8")
set(FASTGAT_CUDA_REGISTERS 0 CACHE STRING "The most registers for a thread, or 0 to let ptxas choose")

foreach(option BLOCK CHUNK IN_FLIGHT REGISTERS)
  if(NOT FASTGAT_CUDA_${option} MATCHES "^[0-9]+$")
    message(FATAL_ERROR "FASTGAT_CUDA_${option} must be a whole number, got '${FASTGAT_CUDA_${option}}'.")
  endif()
  add_compile_definitions(FASTGAT_CUDA_${option}=${FASTGAT_CUDA_${option}})
endforeach()
