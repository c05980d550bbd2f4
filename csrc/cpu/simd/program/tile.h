// One instruction on one tile of rows. Results are packed in scratch. An operand may instead be a table of
// pointers into a tensor, if its width is a whole number of vectors, so gathering it copies nothing.
#pragma once

#include "cpu/program/code.h"
#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA::engine {

using namespace program;

// The rows that the next tile will read. Asked for all at once, they would stall the processor, so each
// instruction asks for some of them as it works.
struct Ahead {
  static constexpr int64_t kBytes = 256;  // the processor finds the rest of a long row by itself
  const char **next, **end;

  FASTGAT_INLINE void fetch() {
    if (next == end) return;
    const char* row = *next++;
    unroll<kBytes / 64>([&](auto line) FASTGAT_LAMBDA { __builtin_prefetch(row + 64 * line); });
  }
};

template <class S>
struct Step {
  const Instruction& is;
  const Register* registers;
  S* out;
  int64_t count;  // of rows
  Ahead& ahead;

  FASTGAT_INLINE bool has(int k) const { return is.args[k] >= 0; }
  FASTGAT_INLINE S* const* rows(int k) const {
    return reinterpret_cast<S* const*>(registers[is.args[k]].rows);
  }
  FASTGAT_INLINE bool is_packed(int k) const { return !has(k) || registers[is.args[k]].is_packed; }
};

// out = f(operands), lane by lane. Packed operands are one long row, whose last vector runs into spare room.
template <int kArity, class S, class F>
__attribute__((noinline)) void pointwise(const Step<S>& step, F f) {
  using V = Wide<S>;
  constexpr int64_t kStep = kLanes<V>;
  const bool is_flat = step.is_packed(0) && step.is_packed(1) && step.is_packed(2);
  const int64_t count = is_flat ? 1 : step.count, width = step.is.width * (is_flat ? step.count : 1);
  S *const *as = step.rows(0), *const *bs = step.rows(kArity > 1), *const *cs = step.rows(2 * (kArity > 2));
  S* out = step.out;
  Ahead ahead = step.ahead;
  for (int64_t r = 0; r < count; ++r, out += width) {
    ahead.fetch();
    const S *a = as[r], *b = bs[r], *c = cs[r];
    const auto at = [&](int64_t i) FASTGAT_LAMBDA {
      if constexpr (kArity == 1) store(out + i, f(load<V>(a + i)));
      if constexpr (kArity == 2) store(out + i, f(load<V>(a + i), load<V>(b + i)));
      if constexpr (kArity == 3) store(out + i, f(load<V>(a + i), load<V>(b + i), load<V>(c + i)));
    };
    int64_t i = 0;
    // Functions of one operand are too long to gain from unrolling.
    if constexpr (kArity > 1 && std::is_same_v<S, float>) {
      for (; i + 4 * kStep <= width; i += 4 * kStep)
        unroll<4>([&](auto k) FASTGAT_LAMBDA { at(i + k * kStep); });
    }
    for (; i < width; i += kStep) at(i);
  }
  step.ahead = ahead;
}

// out = f(a), or f(a + b) if there are two operands, for a function whose steps wait for each other. It takes
// an array of vectors, whose steps it interleaves.
template <class S, class F>
__attribute__((noinline)) void interleaved(const Step<S>& step, F f) {
  using V = Wide<S>;
  constexpr int64_t kStep = kLanes<V>;
  const bool adds = step.has(1), is_flat = step.is_packed(0) && step.is_packed(1);
  const int64_t count = is_flat ? 1 : step.count, width = step.is.width * (is_flat ? step.count : 1);
  S *const *as = step.rows(0), *const *bs = step.rows(adds), *out = step.out;
  Ahead ahead = step.ahead;
  for (int64_t r = 0; r < count; ++r, out += width) {
    const S *a = as[r], *b = bs[r];
    const auto at = [&](int64_t i, auto vectors) FASTGAT_LAMBDA {
      constexpr int kCount = decltype(vectors)::value;
      V x[kCount];
      unroll<kCount>([&](auto k) FASTGAT_LAMBDA { x[k] = load<V>(a + i + k * kStep); });
      if (adds) unroll<kCount>([&](auto k) FASTGAT_LAMBDA { x[k] += load<V>(b + i + k * kStep); });
      f(x);
      unroll<kCount>([&](auto k) FASTGAT_LAMBDA { store(out + i + k * kStep, x[k]); });
    };
    int64_t i = 0;
    if constexpr (std::is_same_v<S, float>) {
      for (; i + 4 * kStep <= width; i += 4 * kStep) ahead.fetch(), at(i, std::integral_constant<int, 4>{});
    }
    for (; i < width; i += kStep) at(i, std::integral_constant<int, 1>{});
  }
  step.ahead = ahead;
}

// Calls f(i, V{}) on vectors that cover [0, width): the widest that fit, and last single numbers.
template <class S, class F>
FASTGAT_INLINE void across(int64_t width, F f) {
  using Short = Vec<S, 16 / sizeof(S)>;
  constexpr int64_t kStep = kLanes<Wide<S>>;
  int64_t i = 0;
  if constexpr (std::is_same_v<S, float>) {
    for (; i + 4 * kStep <= width; i += 4 * kStep) {
      unroll<4>([&](auto k) FASTGAT_LAMBDA { f(i + k * kStep, Wide<S>{}); });
    }
    if (i == width) return;
  }
  for (; i + kStep <= width; i += kStep) f(i, Wide<S>{});
  for (; i + kLanes<Short> <= width; i += kLanes<Short>) f(i, Short{});
  for (; i < width; ++i) f(i, Vec<S, 1>{});
}

// NaN is larger than all else.
template <class V>
FASTGAT_INLINE V maximum(V a, V b) {
  return ((a > b) | (a != a)) ? a : b;
}

template <class S>
FASTGAT_INLINE void copy(S* to, const S* from, int64_t width) {
  across<S>(width, [&](int64_t i, auto v) FASTGAT_LAMBDA { store(to + i, load<decltype(v)>(from + i)); });
}

}  // namespace fastgat::cpu::FASTGAT_ISA::engine
