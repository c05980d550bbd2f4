// The kernels of `aggregate`. A block of columns stays in registers while a row's edges go by.
#include "cpu/aggregate.h"

#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {
namespace {

// Rows are requested this many edges ahead: enough to cover a miss, few enough to stay in the first cache.
constexpr int64_t kAhead = 12;
constexpr int64_t kLineBytes = 64;

enum class Mode { kSum, kScaled, kChosen, kMax };

// Edge ids, in lanes as wide as those of V, so that one comparison selects among both.
template <class V>
using Ids = decltype(V{} < V{});

template <class V>
FASTGAT_INLINE Ids<V> load_ids(const int32_t* from) {
  return __builtin_convertvector(load_bits<Vec<int32_t, kLanes<V>>>(from), Ids<V>);
}

template <class I>
FASTGAT_INLINE void store_ids(int32_t* to, I ids) {
  store_bits(to, __builtin_convertvector(ids, Vec<int32_t, kLanes<I>>));
}

// An equal message does not replace the best, and nothing replaces NaN.
template <class V>
FASTGAT_INLINE void challenge(V& best, Ids<V>& winner, V message, Ids<V> edge) {
  const auto stays = (message <= best) | (best != best);
  best = stays ? best : message;
  winner = stays ? winner : edge;
}

template <int64_t kBytes>
FASTGAT_INLINE void prefetch(const void* from) {
  unroll<(kBytes + kLineBytes - 1) / kLineBytes>(
      [&](auto i) FASTGAT_LAMBDA { __builtin_prefetch(static_cast<const char*>(from) + i * kLineBytes); });
}

// Columns [begin, end), which kCount vectors cover. The upper half of them is counted back from `end`, and
// may overlap what came before: such columns are computed twice, to the same bits.
template <class T, class V, Mode kMode, int kCount>
void gather_columns(const GatherJob& job, const Tile& given, int64_t begin, int64_t end) {
  using S = Sum<T>;
  const Gather& g = job.call;
  const Tile tile = given;
  const int64_t upper = end - kCount * kLanes<V>;
  const int32_t *upcoming = tile.upcoming(kAhead), *upcoming_ids = tile.upcoming_ids(kTermPrefetchEdges);
  const int64_t stride = g.features.row_stride, weight_stride = g.weight.row_stride, width = g.width;
  const T* features = g.features.row<T>(tile.sample, 0);
  const S* weight = g.weight ? g.weight.row<S>(tile.sample, 0) : nullptr;
  const S* scale = static_cast<const S*>(g.scale.data);
  const int32_t* chosen = g.chosen ? g.chosen.row<int32_t>(tile.sample, 0) : nullptr;
  const auto each = [&](auto f) FASTGAT_LAMBDA {
    unroll<kCount>([&](auto k) FASTGAT_LAMBDA { f(k, (k < kCount / 2 ? begin : upper) + k * kLanes<V>); });
  };

  for (int64_t r = 0; r < tile.rows; ++r) {
    const int64_t first = tile.begin(r), stop = tile.end(r);
    V total[kCount];
    Ids<V> winner[kCount];
    const bool is_contest = kMode == Mode::kMax && first < stop;
    each([&](auto k, int64_t) FASTGAT_LAMBDA {
      total[k] = splat<V>(is_contest ? -INFINITY : 0);
      winner[k] = splat<Ids<V>>(is_contest ? tile.edge[first] : -1);
    });

    for (int64_t slot = first; slot < stop; ++slot) {
      const int64_t j = tile.neighbor[slot], ahead = upcoming[slot];
      const T* row = features + j * stride;
      prefetch<kCount * kLanes<V> * sizeof(T)>(features + ahead * stride + begin);
      if constexpr (kMode == Mode::kSum) {
        each([&](auto k, int64_t f) FASTGAT_LAMBDA { total[k] += load<V>(row + f); });
      } else {
        const int32_t edge = tile.edge[slot];
        S product = weight ? weight[edge * weight_stride] : 1;
        if (weight) __builtin_prefetch(weight + upcoming_ids[slot] * weight_stride);
        if (kMode == Mode::kScaled && scale) product *= scale[j];
        if (kMode == Mode::kChosen) prefetch<kCount * kLanes<V> * 4>(chosen + ahead * width + begin);
        const V factor = splat<V>(product);
        const Ids<V> id = splat<Ids<V>>(edge);
        each([&](auto k, int64_t f) FASTGAT_LAMBDA {
          const V x = load<V>(row + f);
          if constexpr (kMode == Mode::kMax) {
            challenge(total[k], winner[k], factor * x, id);
          } else if constexpr (kMode == Mode::kChosen) {
            total[k] = load_ids<V>(chosen + j * width + f) == id ? fma(factor, x, total[k]) : total[k];
          } else {
            total[k] = fma(factor, x, total[k]);
          }
        });
      }
    }

    int32_t* winners = nullptr;
    if (S* partial = static_cast<S*>(tile.partial)) {
      each([&](auto k, int64_t f) FASTGAT_LAMBDA { store(partial + f, total[k]); });
      winners = reinterpret_cast<int32_t*>(partial + width);
    } else {
      if (g.reduce == Reduce::kMean && stop - first > 1) {
        each([&](auto k, int64_t) FASTGAT_LAMBDA { total[k] /= S(stop - first); });
      }
      T* out = job.out.row<T>(tile.sample, tile.first_row + r);
      each([&](auto k, int64_t f) FASTGAT_LAMBDA { store(out + f, total[k]); });
      if (job.winner) winners = job.winner.row<int32_t>(tile.sample, tile.first_row + r);
    }
    if (kMode == Mode::kMax && winners) {
      each([&](auto k, int64_t f) FASTGAT_LAMBDA { store_ids(winners + f, winner[k]); });
    }
  }
}

template <class T, Mode kMode>
void gather_tile(const GatherJob& job, const Tile& tile) {
  using V = Wide<Sum<T>>;
  using N = Narrow<Sum<T>>;
  // Max holds two registers for each vector, and only AVX-512 has 32.
  constexpr int kMost = kMode == Mode::kMax && sizeof(V) < 64 ? 4 : 8;
  const int64_t width = job.call.width;
  if constexpr (kLanes<V> > 8) {  // rows have at least 8 columns
    if (width == kLanes<N>) return gather_columns<T, N, kMode, 1>(job, tile, 0, width);
    if (width < kLanes<V>) return gather_columns<T, N, kMode, 2>(job, tile, 0, width);
  }
  for (int64_t begin = 0, end; begin < width; begin = end) {
    end = begin + kMost * kLanes<V> < width ? begin + kMost * kLanes<V> : width;
    const int64_t count = (end - begin + kLanes<V> - 1) / kLanes<V>;
    const auto block = count > 4   ? gather_columns<T, V, kMode, kMost>
                       : count > 2 ? gather_columns<T, V, kMode, 4>
                       : count > 1 ? gather_columns<T, V, kMode, 2>
                                   : gather_columns<T, V, kMode, 1>;
    block(job, tile, begin, end);
  }
}

template <class T>
void gather_merge(const GatherJob& job, const Hub& hub) {
  using S = Sum<T>;
  using V = Narrow<S>;
  const Gather& g = job.call;
  const bool is_max = g.reduce == Reduce::kMax;
  for (int64_t column = 0; column < g.width; column += kLanes<V>) {
    const int64_t f = column + kLanes<V> < g.width ? column : g.width - kLanes<V>;
    const S* partial = static_cast<const S*>(hub.partials);
    const auto ids = [&] { return load_ids<V>(reinterpret_cast<const int32_t*>(partial + g.width) + f); };
    V total = load<V>(partial + f);
    Ids<V> winner = is_max ? ids() : Ids<V>{};
    for (int64_t chunk = 1; chunk < hub.chunks; ++chunk) {
      partial += hub.stride;
      if (is_max) {
        challenge(total, winner, load<V>(partial + f), ids());
      } else {
        total += load<V>(partial + f);
      }
    }
    if (g.reduce == Reduce::kMean) total /= S(g.rows.ptr[hub.row + 1] - g.rows.ptr[hub.row]);
    store(job.out.row<T>(hub.sample, hub.row) + f, total);
    if (job.winner) store_ids(job.winner.row<int32_t>(hub.sample, hub.row) + f, winner);
  }
}

template <class T>
void dots_tile(const GatherJob& job, const Tile& tile) {
  using S = Sum<T>;
  using V = Narrow<S>;
  const Gather& g = job.call;
  // The last vector ends with the row, and leaves out the lanes that the one before it has counted.
  const int64_t width = g.width, tail = width - kLanes<V>;
  const Ids<V> is_new = lane_numbers<Ids<V>>() >= splat<Ids<V>>(-width & (kLanes<V> - 1));
  const int32_t *upcoming = tile.upcoming(kAhead), *upcoming_ids = tile.upcoming_ids(kTermPrefetchEdges);
  for (int64_t r = 0; r < tile.rows; ++r) {
    const T* own = job.own.row<T>(tile.sample, tile.first_row + r);
    for (int64_t slot = tile.begin(r); slot < tile.end(r); ++slot) {
      const int32_t j = tile.neighbor[slot], edge = tile.edge[slot];
      const T* row = g.features.row<T>(tile.sample, j);
      const T* ahead = g.features.row<T>(tile.sample, upcoming[slot]);
      __builtin_prefetch(job.dots.row<S>(tile.sample, upcoming_ids[slot]));
      const int32_t* chosen = g.chosen ? g.chosen.row<int32_t>(tile.sample, j) : nullptr;
      const auto products = [&](int64_t f) FASTGAT_LAMBDA {
        __builtin_prefetch(ahead + f);
        const V product = load<V>(row + f) * load<V>(own + f);
        if (!chosen) return product;
        return load_ids<V>(chosen + f) == splat<Ids<V>>(edge) ? product : V{};
      };
      // Four sums hide the latency of an addition, and gather less rounding error than one.
      V parts[4] = {is_new ? products(tail) : V{}, V{}, V{}, V{}};
      for (int64_t f = 0; f < tail; f += 4 * kLanes<V>) {
        unroll<4>([&](auto k) FASTGAT_LAMBDA {
          if (f + k * kLanes<V> < tail) parts[k] += products(f + k * kLanes<V>);
        });
      }
      V sums = (parts[0] + parts[1]) + (parts[2] + parts[3]);
      for (int half = kLanes<V> / 2; half > 0; half /= 2) {
        for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
      }
      const S dot = sums[0];
      *job.dots.row<S>(tile.sample, edge) = g.scale ? dot * *g.scale.row<S>(0, j) : dot;
    }
  }
}

}  // namespace

GatherKernels gather_kernels(const Gather& g) {
  return with_dtype(g.dtype, [&](auto stored) {
    using T = decltype(stored);
    const auto tile = g.reduce == Reduce::kMax ? gather_tile<T, Mode::kMax>
                      : g.chosen               ? gather_tile<T, Mode::kChosen>
                      : g.weight || g.scale    ? gather_tile<T, Mode::kScaled>
                                               : gather_tile<T, Mode::kSum>;
    return GatherKernels{tile, gather_merge<T>, dots_tile<T>};
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
