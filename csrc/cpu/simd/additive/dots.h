// Each head's dot product of two rows.
#pragma once

#include "cpu/simd/additive/steps.h"
#include "cpu/simd/sparse/shapes.h"

namespace fastgat::cpu::FASTGAT_ISA::additive {

// `b` gives the second row's vector at a place.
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

template <int kPitch, class T, class U>
FASTGAT_INLINE N head_dots(const T* a, const U* b, int64_t heads, int64_t width) {
  if constexpr (kIsDirect<kPitch>) {
    const auto of_b = [&](Place at) FASTGAT_LAMBDA { return load<V>(b + at.column); };
    if (heads == kPitch && width == 8) return fixed_dots<Eights<float>>(a, of_b);
    if constexpr (kLanes<V> == 16) {
      if (heads == kPitch && width == 32) return fixed_dots<WideHeads<V>>(a, of_b);
    }
  }
  N dots[kLanes<N>];
  int64_t first[kPitch], column = 0;
  unroll<kPitch>([&](auto h)
                     FASTGAT_LAMBDA { dots[h] = N{}, first[h] = std::min<int64_t>(h, heads - 1) * width; });
  const auto add = [&](auto get) FASTGAT_LAMBDA {
    unroll<kPitch>([&](auto h) FASTGAT_LAMBDA {
      dots[h] = fma(get(a + first[h] + column), get(b + first[h] + column), dots[h]);
    });
  };
  for (; column + kLanes<N> <= width; column += kLanes<N>)
    add([](auto* at) FASTGAT_LAMBDA { return load<N>(at); });
  if (column < width) add([&](auto* at) FASTGAT_LAMBDA { return load_first<N>(at, width - column); });
  unroll<kLanes<N>>([&](auto h) FASTGAT_LAMBDA { dots[h] = dots[h % kPitch]; });
  return sum_each(dots);
}

}  // namespace fastgat::cpu::FASTGAT_ISA::additive
