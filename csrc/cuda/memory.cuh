// Features move in packs of 16 bytes, the widest access a thread has, and are widened in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <type_traits>

#include "common/problem.h"

#define FASTGAT_DEVICE __device__ __forceinline__
#define FASTGAT_UNROLL _Pragma("unroll")

namespace fastgat::cuda {

// The build stops the compiler from fusing a product with a sum, so that a score has the same bits in every
// kernel. Where the code wants them fused, it calls these.
FASTGAT_DEVICE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
FASTGAT_DEVICE double fma(double a, double b, double c) { return ::fma(a, b, c); }

// exp2f(x log2(e)) takes half the instructions of expf. Rounding that product costs no more accuracy than
// rounding x = score - shift already did.
FASTGAT_DEVICE float exp(float x) { return ::exp2f(x * 1.44269504f); }
FASTGAT_DEVICE double exp(double x) { return ::exp(x); }

template <class T>
constexpr int kPackSize = 16 / sizeof(T);

inline int64_t pack_size(DType dtype) {
  return with_dtype(dtype, [](auto stored) { return kPackSize<decltype(stored)>; });
}

template <class T>
struct Pack {
  uint32_t words[4];

  FASTGAT_DEVICE static Pack load(const T* address) {
    const uint4 bits = __ldg(reinterpret_cast<const uint4*>(address));
    return {{bits.x, bits.y, bits.z, bits.w}};
  }

  FASTGAT_DEVICE Sum<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, double>) {
      return __hiloint2double(int(words[2 * i + 1]), int(words[2 * i]));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000u : words[i / 2] << 16);
    } else {
      return __half2float(__ushort_as_half(uint16_t(i % 2 ? words[i / 2] >> 16 : words[i / 2])));
    }
  }
};

// Word i of the pack that holds `values`.
template <class T>
FASTGAT_DEVICE uint32_t narrow_word(const Sum<T>* values, int i) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(values[i]);
  } else if constexpr (std::is_same_v<T, double>) {
    return uint32_t(i % 2 ? __double2hiint(values[i / 2]) : __double2loint(values[i / 2]));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(values[2 * i])) |
           uint32_t(__bfloat16_as_ushort(__float2bfloat16_rn(values[2 * i + 1]))) << 16;
  } else {
    return __half_as_ushort(__float2half_rn(values[2 * i])) |
           uint32_t(__half_as_ushort(__float2half_rn(values[2 * i + 1]))) << 16;
  }
}

// N numbers in registers. In memory they are a whole number of packs of T.
template <class S, int N>
struct Vector {
  S items[N];

  FASTGAT_DEVICE S& operator[](int i) { return items[i]; }
  FASTGAT_DEVICE S operator[](int i) const { return items[i]; }

  FASTGAT_DEVICE static Vector load(const S* address) {
    Vector result;
    FASTGAT_UNROLL
    for (int first = 0; first < N; first += kPackSize<S>) {
      const auto pack = Pack<S>::load(address + first);
      FASTGAT_UNROLL
      for (int i = 0; i < kPackSize<S>; ++i) result[first + i] = pack[i];
    }
    return result;
  }

  // From entry `at` on, of a row of `count` numbers that need be neither padded nor aligned. Past its end
  // they are 0. `at` is a multiple of N.
  FASTGAT_DEVICE static Vector load_part(const S* row, int at, int count) {
    Vector result{};
    if (count % kPackSize<S> == 0 && reinterpret_cast<uintptr_t>(row) % 16 == 0) {
      FASTGAT_UNROLL
      for (int first = 0; first < N; first += kPackSize<S>) {
        const auto pack = at + first < count ? Pack<S>::load(row + at + first) : Pack<S>{};
        FASTGAT_UNROLL
        for (int i = 0; i < kPackSize<S>; ++i) result[first + i] = pack[i];
      }
    } else {
      FASTGAT_UNROLL
      for (int i = 0; i < N; ++i) result[i] = at + i < count ? __ldg(row + at + i) : 0;
    }
    return result;
  }
  FASTGAT_DEVICE void store_part(S* row, int at, int count) const {
    FASTGAT_UNROLL
    for (int i = 0; i < N; ++i) {
      if (at + i < count) row[at + i] = items[i];
    }
  }

  template <class T>
  FASTGAT_DEVICE void store(T* address) const {
    FASTGAT_UNROLL
    for (int first = 0; first < N; first += kPackSize<T>) {
      const S* from = items + first;
      // nvcc splits a plain assignment into four stores.
      __stwb(reinterpret_cast<uint4*>(address + first),
             make_uint4(narrow_word<T>(from, 0), narrow_word<T>(from, 1), narrow_word<T>(from, 2),
                        narrow_word<T>(from, 3)));
    }
  }

  template <int kFirst, int kCount>
  FASTGAT_DEVICE Vector<S, kCount> slice() const {
    Vector<S, kCount> result;
    FASTGAT_UNROLL
    for (int i = 0; i < kCount; ++i) result[i] = items[kFirst + i];
    return result;
  }

  FASTGAT_DEVICE void scale(S factor) {
    FASTGAT_UNROLL
    for (int i = 0; i < N; ++i) items[i] *= factor;
  }

  // this += factor * other, for a Vector or a Pack.
  template <class Other>
  FASTGAT_DEVICE void add(const Other& other, S factor = 1) {
    FASTGAT_UNROLL
    for (int i = 0; i < N; ++i) items[i] = fma(factor, other[i], items[i]);
  }
};

// One thread's element in each row of a tensor, whose address then costs two instructions.
template <class T>
class Column {
 public:
  FASTGAT_DEVICE Column(const T* first, int64_t stride)
      : first_(reinterpret_cast<const char*>(first)), bytes_(stride * sizeof(T)) {
#ifdef __CUDA_ARCH__
    asm("" : "+l"(first_));  // or nvcc takes the address apart, and adds it up again for every row
#endif
  }
  FASTGAT_DEVICE const T* operator[](uint32_t row) const {
    return reinterpret_cast<const T*>(first_ + row * bytes_);
  }

 private:
  const char* first_;
  uint64_t bytes_;
};

// A pack of T, widened.
template <class T>
using Wide = Vector<Sum<T>, kPackSize<T>>;

template <class T>
FASTGAT_DEVICE Wide<T> widened(const Pack<T>& pack) {
  Wide<T> result;
  FASTGAT_UNROLL
  for (int i = 0; i < kPackSize<T>; ++i) result[i] = pack[i];
  return result;
}

// sum + <a, b>, where each is a Pack<T> or a Wide<T>.
template <class T, class A, class B>
FASTGAT_DEVICE Sum<T> add_dot(Sum<T> sum, const A& a, const B& b) {
  FASTGAT_UNROLL
  for (int i = 0; i < kPackSize<T>; ++i) sum = fma(a[i], b[i], sum);
  return sum;
}

}  // namespace fastgat::cuda
