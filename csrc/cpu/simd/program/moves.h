// The instructions that move numbers between the entries of a row. A row is [outer, middle, inner].
#pragma once

#include "cpu/simd/program/tile.h"

namespace fastgat::cpu::FASTGAT_ISA::engine {

// [outer, inner] to [outer, middle, inner], times a second operand if `kScales`. With `kAdds`, row r is added
// to `total(r)`.
template <bool kScales, bool kAdds = false, class S, class Total = std::nullptr_t>
__attribute__((noinline)) void spread(const Step<S>& step, Total total = {}) {
  using V = Narrow<S>;
  const int64_t outer = step.is.sizes[0], middle = step.is.sizes[1], inner = step.is.sizes[2];
  const int64_t count = step.count;
  S *const *xs = step.rows(0), *const *ys = step.rows(kScales), *out = step.out;
  for (int64_t r = 0; r < count; ++r) {
    const S *x = xs[r], *y = ys[r];
    step.ahead.fetch();
    if constexpr (kAdds) out = total(r);
    const auto put = [&](int64_t i, auto v) FASTGAT_LAMBDA {
      if constexpr (kScales) v *= load<decltype(v)>(y + i);
      store(out + i, kAdds ? load<decltype(v)>(out + i) + v : v);
    };
    if (inner > 1) {
      for (int64_t a = 0; a < outer; ++a, x += inner) {
        for (int64_t b = 0; b < middle; ++b, out += inner, y += inner) {
          across<S>(inner, [&](int64_t i, auto v) FASTGAT_LAMBDA { put(i, load<decltype(v)>(x + i)); });
        }
      }
    } else if (middle == kLanes<V>) {
      int64_t a = 0;
      for (; a + 4 <= outer; a += 4, out += 4 * middle, y += 4 * middle) {
        unroll<4>([&](auto k) FASTGAT_LAMBDA { put(k * kLanes<V>, splat<V>(x[a + k])); });
      }
      for (; a < outer; ++a, out += middle, y += middle) put(0, splat<V>(x[a]));
    } else if (middle == 2 * kLanes<V>) {
      for (int64_t a = 0; a < outer; ++a, out += middle, y += middle) {
        const V v = splat<V>(x[a]);
        put(0, v), put(kLanes<V>, v);
      }
    } else {
      for (int64_t a = 0; a < outer; ++a, out += middle, y += middle) {
        const S own = x[a];
        across<S>(middle, [&](int64_t i, auto v) FASTGAT_LAMBDA { put(i, splat<decltype(v)>(own)); });
      }
    }
  }
}

// The sums of whole vectors along the last axis, a vector of results at a time. `kVectors` is 0 for any
// number.
template <bool kScales, int kVectors, class S>
FASTGAT_INLINE void fold_last(const Step<S>& step) {
  using V = Narrow<S>;
  constexpr int kStep = kLanes<V>;
  const int64_t width = step.is.sizes[0] * step.is.sizes[1],
                middle = kVectors ? kVectors * kStep : step.is.sizes[1];
  const int64_t count = step.count;
  S *const *xs = step.rows(0), *const *ys = step.rows(kScales), *out = step.out;
  V sums[kStep] = {};
  int held = 0;
  for (int64_t r = 0; r < count; ++r) {
    const S *x = xs[r], *y = ys[r];
    step.ahead.fetch();
    const auto at = [&](int64_t i)
                        FASTGAT_LAMBDA { return kScales ? load<V>(x + i) * load<V>(y + i) : load<V>(x + i); };
    int64_t first = 0;
    if constexpr (kVectors > 0) {  // a row of many heads fills whole vectors of results, from registers
      for (; !held && first + kStep * middle <= width; first += kStep * middle, out += kStep) {
        V own[kStep];
        unroll<kStep>([&](auto k) FASTGAT_LAMBDA {
          own[k] = at(first + k * middle);
          if constexpr (kVectors > 1) own[k] += at(first + k * middle + kStep);
        });
        store(out, sum_each(own));
      }
    }
    for (; first < width; first += middle) {
      V sum = at(first);
      for (int64_t i = kStep; i < middle; i += kStep) sum += at(first + i);
      sums[held++] = sum;
      if (held == kStep) store(out, sum_each(sums)), out += kStep, held = 0;
    }
  }
  if (held) store(out, sum_each(sums));
}

// [outer, middle, inner] to [outer, inner], joining numbers with f.
template <bool kScales, class S, class F>
FASTGAT_INLINE void fold_with(const Step<S>& step, F f) {
  const int64_t outer = step.is.sizes[0], middle = step.is.sizes[1], inner = step.is.sizes[2];
  S* out = step.out;
  for (int64_t r = 0; r < step.count; ++r) {
    const S *x = step.rows(0)[r], *y = step.rows(kScales)[r];
    for (int64_t a = 0; a < outer; ++a, out += inner, x += middle * inner, y += middle * inner) {
      const auto column = [&](int64_t i, auto v) FASTGAT_LAMBDA {
        using V = decltype(v);
        const auto at = [&](int64_t k) FASTGAT_LAMBDA {
          return kScales ? load<V>(x + k) * load<V>(y + k) : load<V>(x + k);
        };
        v = at(i);
        for (int64_t b = 1; b < middle; ++b) v = f(v, at(b * inner + i));
        store(out + i, v);
      };
      int64_t i = 0;
      for (; i + kLanes<Narrow<S>> <= inner; i += kLanes<Narrow<S>>) column(i, Narrow<S>{});
      for (; i < inner; ++i) column(i, Vec<S, 1>{});
    }
  }
}

// The sum over the middle axis, of products with a second operand if `kScales`.
template <bool kScales, class S>
__attribute__((noinline)) void fold(const Step<S>& step) {
  constexpr int kStep = kLanes<Narrow<S>>;
  const int64_t middle = step.is.sizes[1];
  if (step.is.sizes[2] > 1 || middle % kStep)
    return fold_with<kScales>(step, [](auto a, auto b) { return a + b; });
  if (middle == kStep) return fold_last<kScales, 1>(step);
  if (middle == 2 * kStep) return fold_last<kScales, 2>(step);
  fold_last<kScales, 0>(step);
}

template <class S>
__attribute__((noinline)) void take(const Step<S>& step) {
  S* out = step.out;
  const int32_t *begin = step.is.runs.data(), *end = begin + step.is.runs.size();
  for (int64_t r = 0; r < step.count; ++r) {
    const S* x = step.rows(0)[r];
    for (const int32_t* run = begin; run < end; out += run[1], run += 2) {
      if (run[0] < 0) {
        across<S>(run[1], [&](int64_t i, auto v) FASTGAT_LAMBDA { store(out + i, v); });
      } else if (run[1] == 1) {
        *out = x[run[0]];
      } else {
        copy(out, x + run[0], run[1]);
      }
    }
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA::engine
