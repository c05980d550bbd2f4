// Small kernels that each have one bug, or its cure, to show that the emulator tells them apart.
// Usage: planted KERNEL right|wrong
#include <cuda_runtime.h>

#include <cstdio>
#include <map>
#include <string>
#include <vector>

constexpr unsigned kThreads = 64, kWholeWarp = 0xFFFFFFFFu;

// Each kernel that is right leaves out[i] = in[i].
__global__ void out_of_bounds(const unsigned* in, unsigned* out, bool wrong) {
  out[threadIdx.x] = __ldg(in + threadIdx.x + wrong);
}

__global__ void misaligned_load(const unsigned* in, unsigned* out, bool wrong) {
  const uint4 pack = __ldg(reinterpret_cast<const uint4*>(in + wrong));
  out[threadIdx.x] = threadIdx.x == 1 ? (wrong ? pack.x : pack.y) : in[threadIdx.x];
}

__global__ void misaligned_store(const unsigned* in, unsigned* out, bool wrong) {
  const unsigned* from = in + wrong;
  __stwb(reinterpret_cast<uint4*>(out + wrong), make_uint4(from[0], from[1], from[2], from[3]));
  out[threadIdx.x] = in[threadIdx.x];
}

__global__ void divergent_shuffle(const unsigned* in, unsigned* out, bool wrong) {
  out[threadIdx.x] = in[threadIdx.x];
  if (threadIdx.x % 32 >= 16) return;
  out[threadIdx.x] = __shfl_xor_sync(wrong ? kWholeWarp : 0xFFFF, in[threadIdx.x ^ 1], 1);
}

__global__ void divergent_barrier(const unsigned* in, unsigned* out, bool wrong) {
  out[threadIdx.x] = in[threadIdx.x];
  if (!wrong || threadIdx.x < 32) __syncthreads();
}

// Right by luck if the first thread runs first.
__global__ void missing_barrier(const unsigned* in, unsigned* out, bool wrong) {
  __shared__ unsigned first;
  if (threadIdx.x == 0) first = in[0];
  if (!wrong) __syncthreads();
  out[threadIdx.x] = first + threadIdx.x;
}

int main(int, char** words) {
  const std::map<std::string, decltype(&out_of_bounds)> kernels{
      {"out_of_bounds", out_of_bounds},         {"misaligned_load", misaligned_load},
      {"misaligned_store", misaligned_store},   {"divergent_shuffle", divergent_shuffle},
      {"divergent_barrier", divergent_barrier}, {"missing_barrier", missing_barrier}};
  std::vector<unsigned> in(kThreads), out(kThreads);
  for (unsigned i = 0; i < kThreads; ++i) in[i] = 100 + i;
  const unsigned* from = in.data();
  unsigned* to = out.data();
  bool wrong = std::string(words[2]) == "wrong";
  void* arguments[] = {&from, &to, &wrong};
  const auto stream = reinterpret_cast<cudaStream_t>(emulator::kStream);
  cudaLaunchKernel(kernels.at(words[1]), dim3(1), dim3(kThreads), arguments, 0, stream);
  if (out != in) std::fputs("wrong result\n", stderr);
  return out != in;
}
