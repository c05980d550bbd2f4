// Each head's dot product of two rows.
#pragma once

#include "cpu/simd/additive/steps.h"
#include "cpu/simd/sparse/shapes.h"

namespace fastgat::cpu::FASTGAT_ISA::additive {

// The heads' dot products for a shape known at compile time. `b(place)` gives the second row's vector.
template <class Shape, class T, class B>
FASTGAT_INLINE N fixed_dots(const T* a, B b) {
  typename Shape::Dots dots;
  Shape::for_heads([&](int64_t head) FASTGAT_LAMBDA {
    V dot{};
    Shape::for_vectors(head,
                       [&](Place at, auto) FASTGAT_LAMBDA { dot = fma(load<V>(a + at.column), b(at), dot); });
    dots.set(head, dot);
  });
  return part<0>(Shape::Dots::sum(&dots, 1));
}

// The heads' dot products of row `a` with each of the rows `b`, whose results lie kPitch lanes apart. With
// fewer rows than fill a vector, the results repeat.
template <int kPitch, int kRows, class T, class U>
FASTGAT_INLINE N dots_with_each(const T* a, const U* const (&b)[kRows], int64_t heads, int64_t width) {
  if constexpr (kIsDirect<kPitch>) {
    const auto of_b = [&](Place at) FASTGAT_LAMBDA { return load<V>(b[0] + at.column); };
    if (heads == kPitch && width == 8) return fixed_dots<Eights<float>>(a, of_b);
    if constexpr (kLanes<V> == 16) {
      if (heads == kPitch && width == 32) return fixed_dots<WideHeads<V>>(a, of_b);
    }
  }
  constexpr int kDots = kRows * kPitch;
  N dots[kLanes<N>] = {};
  int64_t first[kPitch], column = 0;
  unroll<kPitch>([&](auto h) FASTGAT_LAMBDA { first[h] = std::min<int64_t>(h, heads - 1) * width; });
  const auto add = [&](auto get) FASTGAT_LAMBDA {
    unroll<kDots>([&](auto i) FASTGAT_LAMBDA {
      const int64_t at = first[i % kPitch] + column;
      dots[i] = fma(get(a + at), get(b[i / kPitch] + at), dots[i]);
    });
  };
  const auto whole = [](auto* at) FASTGAT_LAMBDA { return load<N>(at); };
  // In four lanes, a wide head would be one long chain of additions. Runs of eight vectors round less.
  if constexpr (kLanes<N> == 4) {
    N runs[kDots] = {};
    while (column + 8 * kLanes<N> < width) {
      for (int i = 0; i < 8; ++i, column += kLanes<N>) add(whole);
      unroll<kDots>([&](auto i) FASTGAT_LAMBDA { runs[i] += std::exchange(dots[i], N{}); });
    }
    for (; column + kLanes<N> <= width; column += kLanes<N>) add(whole);
    unroll<kDots>([&](auto i) FASTGAT_LAMBDA { dots[i] += runs[i]; });
  }
  for (; column + kLanes<N> <= width; column += kLanes<N>) add(whole);
  if (column < width) add([&](auto* at) FASTGAT_LAMBDA { return load_first<N>(at, width - column); });
  unroll<kLanes<N>>([&](auto i) FASTGAT_LAMBDA { dots[i] = dots[i % kDots]; });
  return sum_each(dots);
}

template <int kPitch, class T, class U>
FASTGAT_INLINE N head_dots(const T* a, const U* b, int64_t heads, int64_t width) {
  const U* const rows[] = {b};
  return dots_with_each<kPitch>(a, rows, heads, width);
}

}  // namespace fastgat::cpu::FASTGAT_ISA::additive
