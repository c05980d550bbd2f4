// Stands in for CUDA's header, so that a host compiler builds the .cu files unchanged. It has only what they
// use. scheduler.cpp runs the threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __grid_constant__
#define __shared__ static  // one block runs at a time

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

// UBSan enforces the alignment, as a GPU does.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorInvalidResourceHandle };
enum cudaDeviceAttr { cudaDevAttrMaxGridDimX, cudaDevAttrMaxGridDimY };
using cudaStream_t = struct CUstream_st*;
#define CUDART_VERSION 0

namespace emulator {

#ifdef EMULATOR_SMALL_GRIDS
// Far below a GPU's, so that small problems reach the code for grids that cannot hold them.
constexpr unsigned kMaxBlocksX = 12, kMaxBlocksY = 2;
#else
constexpr unsigned kMaxBlocksX = 0x7FFFFFFF, kMaxBlocksY = 0xFFFF;
#endif
// The only stream. A launch on any other, such as the default, fails.
constexpr uintptr_t kStream = 0x57;
inline thread_local int current_device = 0;

cudaError_t run_grid(dim3 grid, dim3 block, cudaStream_t stream, const std::function<void()>& kernel);

// Each waits for the threads that it names, which must all come to the same line.
uint64_t shuffle_xor(unsigned mask, uint64_t bits, int distance, int line);
unsigned vote(unsigned mask, bool predicate, int line);
void barrier(int line);

template <class To, class From>
To copy_bits(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class... Arguments, size_t... kIndex>
void call(void (*kernel)(Arguments...), void** addresses, std::index_sequence<kIndex...>) {
  kernel(*static_cast<Arguments*>(addresses[kIndex])...);
}

}  // namespace emulator

template <class... Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments...), dim3 grid, dim3 block, void** addresses, size_t,
                             cudaStream_t stream) {
  return emulator::run_grid(grid, block, stream, [=] {
    emulator::call(kernel, addresses, std::index_sequence_for<Arguments...>{});
  });
}

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidConfiguration ? "invalid configuration argument"
                                                 : "invalid resource handle";
}
inline cudaError_t cudaGetDevice(int* device) { return *device = emulator::current_device, cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) { return emulator::current_device = device, cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = which == cudaDevAttrMaxGridDimX ? emulator::kMaxBlocksX : emulator::kMaxBlocksY;
  return cudaSuccess;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}
template <class T>
void __stwb(T* address, T value) {
  *address = value;
}

// Threads take turns, so nothing comes between the read and the write.
inline int atomicAdd(int* address, int value) { return std::exchange(*address, *address + value); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  using namespace emulator;
  return copy_bits<T>(shuffle_xor(mask, copy_bits<uint64_t>(value), distance, line));
}
inline bool __any_sync(unsigned mask, bool predicate, int line = __builtin_LINE()) {
  return emulator::vote(mask, predicate, line);
}
inline unsigned __ballot_sync(unsigned mask, bool predicate, int line = __builtin_LINE()) {
  return emulator::vote(mask, predicate, line);
}
inline void __syncthreads(int line = __builtin_LINE()) { emulator::barrier(line); }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

inline float __uint_as_float(unsigned bits) { return emulator::copy_bits<float>(bits); }
inline unsigned __float_as_uint(float x) { return emulator::copy_bits<unsigned>(x); }
inline int __double2hiint(double x) { return int(emulator::copy_bits<uint64_t>(x) >> 32); }
inline int __double2loint(double x) { return int(emulator::copy_bits<uint64_t>(x)); }
inline double __hiloint2double(int high, int low) {
  return emulator::copy_bits<double>(uint64_t(unsigned(high)) << 32 | unsigned(low));
}
