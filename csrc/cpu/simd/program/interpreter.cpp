// Runs a sweep's instructions one after the other on tiles of rows, whose results stay in the first cache.
// A merged instruction rounds as its two parts would, so a value has the same bits in every sweep.
#include "common/dropout.h"
#include "cpu/simd/program/functions.h"
#include "cpu/simd/program/matrices.h"
#include "cpu/simd/program/moves.h"

namespace fastgat::cpu::FASTGAT_ISA {
namespace engine {
namespace {

template <class S>
constexpr Storage kOwn = std::is_same_v<S, float> ? Storage::kFloat32 : Storage::kFloat64;

// Whether the instruction gives the same row for all, which `prepare` then sets once.
FASTGAT_INLINE bool is_fixed(const Instruction& is) {
  return is.op == Op::constant || is.op == Op::iota || (is.op == Op::load && is.place == kShared);
}

template <class S, class T>
FASTGAT_INLINE void widen(S* to, const T* from, int64_t width) {
  using V = Narrow<float>;
  for (int64_t i = 0; i < width; i += kLanes<V>) {
    if (std::is_same_v<S, float> && i + kLanes<V> <= width) {
      store_bits(to + i, load<V>(from + i));
      continue;
    }
    const int64_t lanes = std::min<int64_t>(kLanes<V>, width - i);
    const V v = load_first<V>(from + i, lanes);
    for (int64_t k = 0; k < lanes; ++k) to[i + k] = v[k];
  }
}

template <class S, class T>
FASTGAT_INLINE void narrow(T* to, const S* from, int64_t width) {
  using V = Narrow<float>;
  for (int64_t i = 0; i < width; i += kLanes<V>) {
    if (std::is_same_v<S, float> && i + kLanes<V> <= width) {
      store(to + i, load_bits<V>(from + i));
      continue;
    }
    const int64_t lanes = std::min<int64_t>(kLanes<V>, width - i);
    V v{};
    for (int64_t k = 0; k < lanes; ++k) v[k] = from[i + k];
    lanes < kLanes<V> ? store_first(to + i, v, lanes) : store(to + i, v);
  }
}

template <class S>
__attribute__((noinline)) void read_row(S* to, const void* from, Storage storage, int64_t width) {
  if (storage == kOwn<S>) return copy(to, static_cast<const S*>(from), width);
  if (storage == Storage::kFloat16) return widen(to, static_cast<const Float16*>(from), width);
  if (storage == Storage::kBFloat16) return widen(to, static_cast<const BFloat16*>(from), width);
  if (storage == Storage::kFloat32) return widen(to, static_cast<const float*>(from), width);
  for (int64_t i = 0; i < width; ++i) to[i] = static_cast<const uint8_t*>(from)[i] != 0;
}

template <class S>
__attribute__((noinline)) void write_row(void* to, const S* from, Storage storage, int64_t width) {
  if (storage == Storage::kFloat16) return narrow(static_cast<Float16*>(to), from, width);
  if (storage == Storage::kBFloat16) return narrow(static_cast<BFloat16*>(to), from, width);
  narrow(static_cast<float*>(to), from, width);
}

template <class S>
void prepare(const Frame& frame) {
  const Sweep& sweep = *frame.sweep;
  for (size_t k = 0; k < sweep.code.size(); ++k) {
    const Instruction& is = sweep.code[k];
    if (is.is_total() || is.op == Op::store) continue;
    Register& own = frame.registers[k];
    S* out = reinterpret_cast<S*>(frame.scratch) + is.offset * sweep.tile;
    const bool is_in_place = is.op == Op::load && frame.tensors[is.tensor].storage == kOwn<S>;
    // A single vector is copied as fast as its address, and a packed operand lets its readers run one long
    // loop.
    own.is_packed =
        is.width % kLanes<Wide<S>> || is.width == kLanes<Wide<S>> || !(is_in_place || is_fixed(is));
    for (int64_t r = 0; r < sweep.tile; ++r) own.rows[r] = out + (own.is_packed ? r * is.width : 0);
    if (!is_fixed(is)) continue;
    for (int64_t r = 0; r < (own.is_packed ? sweep.tile : 1); ++r, out += is.width) {
      if (is.op == Op::load) {
        read_row(out, frame.tensors[is.tensor].data, frame.tensors[is.tensor].storage, is.width);
      } else {
        for (int64_t i = 0; i < is.width; ++i) out[i] = is.op == Op::iota ? S(i) : S(is.number);
      }
    }
  }
}

// Lists the long rows of the `count` edges from `first` on, and asks for the short ones at once.
template <class S>
FASTGAT_INLINE Ahead look_ahead(const Frame& frame, const Span& span, int64_t first, int64_t count) {
  const char** end = frame.upcoming;
  for (const Instruction& is : frame.sweep->code) {
    if (is.tensor < 0 || is.place == kShared) continue;
    const Tensor tensor = frame.tensors[is.tensor];
    const int64_t* index = span.index[is.place] + first;
    if (is.width * sizeof(S) < Ahead::kBytes / 2) {
      if (is.place == kDst && frame.hub_place != kSrc) continue;  // these come in order
      for (int64_t r = 0; r < count; ++r) __builtin_prefetch(tensor.data + index[r] * tensor.stride);
    } else {
      for (int64_t r = 0; r < count; ++r)
        *end = tensor.data + index[r] * tensor.stride, end += index[r] != index[r - 1];
    }
  }
  return {frame.upcoming, end};
}

template <class S>
FASTGAT_INLINE void gather(const Step<S>& step, Register& own, const Tensor tensor, const int64_t* index) {
  const int64_t count = step.count, width = step.is.width;
  const auto row = [&](int64_t r) FASTGAT_LAMBDA { return tensor.data + index[r] * tensor.stride; };
  if (!own.is_packed) {
    for (int64_t r = 0; r < count; ++r) own.rows[r] = row(r);
  } else if (width == kLanes<Wide<S>> && tensor.storage == kOwn<S>) {
    S* out = step.out;
    for (int64_t r = 0; r < count; ++r) store(out + r * width, load_bits<Wide<S>>(row(r)));
  } else if (width == 1 && tensor.storage == kOwn<S>) {
    for (int64_t r = 0; r < count; ++r) step.out[r] = *reinterpret_cast<S*>(row(r));
  } else if (tensor.storage == kOwn<S>) {
    for (int64_t r = 0; r < count; ++r) copy(step.out + r * width, reinterpret_cast<S*>(row(r)), width);
  } else {
    for (int64_t r = 0; r < count; ++r) read_row(step.out + r * width, row(r), tensor.storage, width);
  }
}

template <class S>
__attribute__((noinline)) void scatter(const Step<S>& step, const Tensor tensor, const int64_t* index) {
  const int64_t count = step.count, width = step.is.width;
  S* const* rows = step.rows(0);
  for (int64_t r = 0; r < count; ++r) {
    void* to = tensor.data + index[r] * tensor.stride;
    tensor.storage == kOwn<S> ? copy(static_cast<S*>(to), rows[r], width)
                              : write_row(to, rows[r], tensor.storage, width);
  }
}

// Joins each row into its node's total with f(total, row), or f(total, row * second operand) if `kScales`.
template <bool kScales, class S, class F>
__attribute__((noinline)) void total(const Step<S>& step, const Tensor tensor, const int64_t* index,
                                     int64_t hub, char* aside, F f) {
  const int64_t count = step.count, width = step.is.width;
  S *const *xs = step.rows(0), *const *ys = step.rows(kScales);
  if (!kScales && width == kLanes<Narrow<S>>) {  // a number for each head, mostly
    for (int64_t r = 0; r < count; ++r) {
      S* to = reinterpret_cast<S*>(index[r] == hub ? aside : tensor.data + index[r] * tensor.stride);
      store(to, f(load<Narrow<S>>(to), load<Narrow<S>>(xs[r])));
    }
    return;
  }
  for (int64_t r = 0; r < count; ++r) {
    S* to = reinterpret_cast<S*>(index[r] == hub ? aside : tensor.data + index[r] * tensor.stride);
    const S *x = xs[r], *y = ys[r];
    step.ahead.fetch();
    across<S>(width, [&](int64_t i, auto v) FASTGAT_LAMBDA {
      using V = decltype(v);
      store(to + i, f(load<V>(to + i), kScales ? load<V>(x + i) * load<V>(y + i) : load<V>(x + i)));
    });
  }
}

template <class S>
__attribute__((noinline)) void noise(const Step<S>& step, int64_t seed, const int64_t* edges) {
  using V = Narrow<S>;
  using U = Vec<uint32_t, kLanes<V>>;
  const int64_t width = step.is.width;
  const V scale = splat<V>(step.is.number);
  for (int64_t i = 0; i < width; i += kLanes<V>) {
    const U salt = dropout_salt(seed, step.is.sizes[0], lane_numbers<U>() + uint32_t(i));
    for (int64_t r = 0; r < step.count; ++r) {
      const V v = where_kept(dropout_hash(salt, dropout_word(edges[r])), uint32_t(step.is.sizes[1]), scale);
      S* to = step.out + r * width + i;
      i + kLanes<V> <= width ? store(to, v) : store_first(to, v, width - i);
    }
  }
}

// An id outside the table gives NaN. Callers check their ids first.
template <class S>
__attribute__((noinline)) void lookup(const Step<S>& step, const S* table) {
  const int64_t ids = step.is.sizes[0], rows = step.is.sizes[1], columns = step.is.sizes[2];
  S* out = step.out;
  for (int64_t r = 0; r < step.count; ++r) {
    for (int64_t k = 0; k < ids; ++k, out += columns) {
      const S id = step.rows(0)[r][k];
      id >= 0 && id < rows ? copy(out, table + int64_t(id) * columns, columns)
                           : std::fill(out, out + columns, NAN);
    }
  }
}

template <class S>
FASTGAT_INLINE void compute(const Step<S>& step) {
  using V = Wide<S>;
  namespace fn = functions;
  const auto one = []() FASTGAT_LAMBDA { return splat<V>(1); };
  const auto both = [](V a, V b, auto f) FASTGAT_LAMBDA {
    for (int i = 0; i < kLanes<V>; ++i) a[i] = f(a[i], b[i]);
    return a;
  };
#define FASTGAT_1(name, formula) \
  case Op::name:                 \
    return pointwise<1>(step, [&](V a) FASTGAT_LAMBDA { return formula; })
#define FASTGAT_2(name, formula) \
  case Op::name:                 \
    return pointwise<2>(step, [&](V a, V b) FASTGAT_LAMBDA { return formula; })
#define FASTGAT_3(name, formula) \
  case Op::name:                 \
    return pointwise<3>(step, [&](V a, V b, V c) FASTGAT_LAMBDA { return formula; })
#define FASTGAT_ALL(name) \
  case Op::name:          \
    return interleaved(step, [](auto& x) FASTGAT_LAMBDA { fn::name##_all(x); })
  switch (step.is.op) {
    FASTGAT_1(neg, -a);
    FASTGAT_1(abs, fn::abs(a));
    FASTGAT_1(sqrt, fn::sqrt(a));
    FASTGAT_ALL(exp);
    FASTGAT_ALL(expm1);
    FASTGAT_1(log, fn::log(a));
    FASTGAT_1(log1p, fn::log1p(a));
    FASTGAT_ALL(sigmoid);
    FASTGAT_ALL(tanh);
    FASTGAT_ALL(relu);
    FASTGAT_1(erf, fn::erf(a));
    FASTGAT_1(sin, fn::sine<0>(a));
    FASTGAT_1(cos, fn::sine<1>(a));
    FASTGAT_1(floor, fn::floor(a));
    FASTGAT_1(round, fn::round(a));
    FASTGAT_2(add, a + b);
    FASTGAT_2(sub, a - b);
    FASTGAT_2(mul, a * b);
    FASTGAT_2(div, a / b);
    FASTGAT_2(maximum, maximum(a, b));
    FASTGAT_2(minimum, ((a < b) | (a != a)) ? a : b);
    FASTGAT_2(pow, both(a, b, [](S x, S y) { return std::pow(x, y); }));
    FASTGAT_2(atan2, both(a, b, [](S x, S y) { return std::atan2(x, y); }));
    FASTGAT_2(gt, a > b ? one() : V{});
    FASTGAT_2(ge, a >= b ? one() : V{});
    FASTGAT_2(eq, a == b ? one() : V{});
    FASTGAT_2(gate, a <= 0 ? V{} : b);
    FASTGAT_2(sigmoid_slope, b * ((1 - a) * a));
    FASTGAT_2(tanh_slope, b * (1 - a * a));
    FASTGAT_3(where, a != 0 ? b : c);
    FASTGAT_3(mul_add, a * b + c);
    FASTGAT_3(leaky, a > 0 ? b : b * c);
    case Op::spread:
      return step.has(1) ? spread<true>(step) : spread<false>(step);
    case Op::fold:
      return step.has(1) ? fold<true>(step) : fold<false>(step);
    case Op::fold_max:
      return fold_with<false>(step, [](auto a, auto b) { return maximum(a, b); });
    case Op::take:
      return take(step);
    default:
      return;
  }
}

template <class S>
void run(const Frame& frame, const Span& span) {
  const Sweep& sweep = *frame.sweep;
  const auto add = [](auto a, auto b) FASTGAT_LAMBDA { return a + b; };
  for (int64_t first = 0; first < span.count; first += sweep.tile) {
    const int64_t count = std::min(sweep.tile, span.count - first);
    const int64_t next = sweep.domain == kEdge ? std::min(sweep.tile, span.count - first - count) : 0;
    Ahead ahead = look_ahead<S>(frame, span, first + count, next);
    for (size_t k = 0; k < sweep.code.size(); ++k) {
      const Instruction& is = sweep.code[k];
      const Step<S> step{is, frame.registers, reinterpret_cast<S*>(frame.scratch) + is.offset * sweep.tile,
                         count, ahead};
      const int64_t* index = span.index[is.place] + first;
      if (is.op == Op::noise) noise(step, frame.seed, span.index[kEdge] + first);
      if (is.tensor < 0) {
        compute(step);
        continue;
      }
      const bool writes = is.is_total() || is.op == Op::store;
      if (is_fixed(is) || (writes && !(frame.written >> is.place & 1))) continue;
      const Tensor& tensor = frame.tensors[is.tensor];

      const int64_t hub = is.place == kShared ? 0 : is.place == frame.hub_place ? frame.hub : -1;
      if (is.op == Op::load) {
        gather(step, frame.registers[k], tensor, index);
      } else if (is.op == Op::store) {
        scatter(step, tensor, index);
      } else if (is.op == Op::sum && is.sizes[0]) {
        spread<true, true>(step, [index, hub, tensor, aside = frame.aside[k]](int64_t r) FASTGAT_LAMBDA {
          return reinterpret_cast<S*>(index[r] == hub ? aside : tensor.data + index[r] * tensor.stride);
        });
      } else if (is.op == Op::sum) {
        step.has(1) ? total<true>(step, tensor, index, hub, frame.aside[k], add)
                    : total<false>(step, tensor, index, hub, frame.aside[k], add);
      } else if (is.op == Op::max) {
        total<false>(step, tensor, index, hub, frame.aside[k], [](auto a, auto b) { return maximum(a, b); });
      } else if (is.op == Op::outer) {
        outer(step, reinterpret_cast<S*>(frame.aside[k]));
      } else if (is.op == Op::product) {
        product(step, reinterpret_cast<const S*>(tensor.data));
      } else {
        lookup(step, reinterpret_cast<const S*>(tensor.data));
      }
    }
  }
}

}  // namespace
}  // namespace engine

program::Interpreter interpreter(bool is_double) {
  if (is_double) return {engine::prepare<double>, engine::run<double>};
  return {engine::prepare<float>, engine::run<float>};
}

}  // namespace fastgat::cpu::FASTGAT_ISA
