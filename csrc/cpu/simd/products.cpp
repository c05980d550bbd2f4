#include "cpu/simd/products.h"

namespace fastgat::cpu::FASTGAT_ISA {
namespace {

// Two vectors of sums for each of these rows, and the factors, fill the 16 or 32 registers well enough.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRowsInTile = 8;
#else
constexpr int kRowsInTile = 6;
#endif
// So many rows of a panel of b stay in the first-level cache. A longer sum would also round more.
constexpr int64_t kRun = FASTGAT_VECTOR_BYTES == 64 ? 128 : 256;

// One run of the inner axis, for the columns of one panel. Each row of b has whole vectors.
template <class S>
struct Panel {
  const S *a, *b, *bias;
  S* c;
  int64_t a_row, a_column, b_row, c_row;  // strides
  int64_t inner, columns;
  bool adds;
};

template <class V, int kVectors, int kRows, class S>
__attribute__((noinline)) void multiply_tiles(const Panel<S>& shared, int64_t row, int64_t tiles) {
  const Panel<S> p = shared;  // a copy, which no store can change
  const bool is_whole = p.columns == kVectors * kLanes<V>;
  for (; tiles; --tiles, row += kRows) {
    const S *a = p.a + row * p.a_row, *b = p.b;
    S* c = p.c + row * p.c_row;
    V sums[kRows * kVectors];
    unroll<kRows * kVectors>([&](auto i) FASTGAT_LAMBDA { sums[i] = V{}; });
    // A panel's rows lie too far apart for the processor to foresee them.
    unroll<kRows>([&](auto r) FASTGAT_LAMBDA { __builtin_prefetch(c + (kRows + r) * p.c_row); });
#pragma GCC unroll 2
    for (int64_t k = p.inner; k; --k, a += p.a_column, b += p.b_row) {
      V right[kVectors];
      unroll<kVectors>([&](auto v) FASTGAT_LAMBDA { right[v] = load<V>(b + v * kLanes<V>); });
      unroll<kRows>([&](auto r) FASTGAT_LAMBDA {
        const V left = splat<V>(a[r * p.a_row]);
        unroll<kVectors>([&](auto v) FASTGAT_LAMBDA {
          sums[r * kVectors + v] = fma(left, right[v], sums[r * kVectors + v]);
        });
      });
    }
    const auto write = [&](auto get, auto set) FASTGAT_LAMBDA {
      unroll<kRows * kVectors>([&](auto i) FASTGAT_LAMBDA {
        constexpr int kColumn = i % kVectors * kLanes<V>;
        S* to = c + i / kVectors * p.c_row + kColumn;
        const V sum = p.bias ? sums[i] + get(p.bias + kColumn) : sums[i];
        set(to, p.adds ? sum + get(to) : sum);
      });
    };
    if (kVectors > 1 || is_whole) {
      write([](const S* at) FASTGAT_LAMBDA { return load<V>(at); },
            [](S* at, V v) FASTGAT_LAMBDA { store(at, v); });
    } else if constexpr (std::is_same_v<V, Narrow<S>>) {
      write([&](const S* at) FASTGAT_LAMBDA { return load_first<V>(at, p.columns); },
            [&](S* at, V v) FASTGAT_LAMBDA { store_first(at, v, p.columns); });
    }
  }
}

// Tiles of nearly equal height, since a low one would wait for its own sums.
template <class V, int kVectors, class S>
void multiply_panel(const Panel<S>& p, int64_t rows) {
  const int64_t tiles = divide_up(rows, kRowsInTile), height = divide_up(rows, tiles);
  const int64_t high = rows - tiles * (height - 1);
  unroll<kRowsInTile>([&](auto i) FASTGAT_LAMBDA {
    constexpr int kRows = kRowsInTile - i;
    if (kRows == height) multiply_tiles<V, kVectors, kRows>(p, 0, high);
    if (kRows == height - 1 && high < tiles)
      multiply_tiles<V, kVectors, kRows>(p, high * height, tiles - high);
  });
}

// Four rows of `to` from a Narrow vector of columns of `from`, in each of which the four numbers are
// adjacent.
FASTGAT_INLINE void transpose_four(const float* from, int64_t stride, float* to, int64_t pitch) {
  using N = Narrow<float>;
  N v[4];
  unroll<4>([&](auto i) FASTGAT_LAMBDA {
#ifdef __AVX2__
    v[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from + i * stride)),
                                _mm_loadu_ps(from + (4 + i) * stride), 1);
#else
    v[i] = load<N>(from + i * stride);
#endif
  });
  const auto zip = [](N a, N b, N* zipped) FASTGAT_LAMBDA {
#ifdef __AVX2__  // within each 128-bit half
    zipped[0] = _mm256_unpacklo_ps(a, b), zipped[1] = _mm256_unpackhi_ps(a, b);
#else
    zipped[0] = shuffle<0, 4, 1, 5>(a, b), zipped[1] = shuffle<2, 6, 3, 7>(a, b);
#endif
  };
  N even[2], odd[2];
  zip(v[0], v[2], even), zip(v[1], v[3], odd);
  zip(even[0], odd[0], v), zip(even[1], odd[1], v + 2);
  unroll<4>([&](auto i) FASTGAT_LAMBDA { store(to + i * pitch, v[i]); });
}

// Copies a panel of b into adjacent rows of kPitch numbers, with zeros after its columns.
template <int kPitch, class S>
void pack(const S* b, int64_t row_stride, int64_t column_stride, int64_t rows, int64_t columns, S* to) {
  using N = Narrow<S>;
  int64_t k = 0;
  if (column_stride == 1) {
    for (; k < rows; ++k) {
      const S* from = b + k * row_stride;
      unroll<kPitch / kLanes<N>>([&](auto v) FASTGAT_LAMBDA {
        const bool is_whole = kPitch > kLanes<N> || columns == kPitch;
        store(to + k * kPitch + v * kLanes<N>,
              is_whole ? load<N>(from + v * kLanes<N>) : load_first<N>(from, columns));
      });
    }
  }
  if constexpr (std::is_same_v<S, float>) {
    if (k == 0 && row_stride == 1 && columns == kPitch) {
      // Eight columns at a time: more, at a stride of a power of two, would evict each other.
      for (int64_t n = 0; n < kPitch; n += kLanes<N>) {
        for (k = 0; k + 4 <= rows; k += 4)
          transpose_four(b + n * column_stride + k, column_stride, to + k * kPitch + n, kPitch);
      }
    }
  }
  for (; k < rows; ++k) {
    for (int64_t n = 0; n < kPitch; ++n)
      to[k * kPitch + n] = n < columns ? b[k * row_stride + n * column_stride] : 0;
  }
}

}  // namespace

template <class S>
void multiply_rows(const Products& p, int64_t block, int64_t begin, int64_t end) {
  using N = Narrow<S>;
  using V = Wide<S>;
  alignas(64) S packed[kRun * 2 * kLanes<V>];
  const int64_t rows = end - begin, b_row = p.b.strides[2], b_column = p.b.strides[3];
  for (int64_t head = 0; head < p.heads && rows > 0; ++head) {
    const auto at = [&](const Products::Matrices& m, int64_t row, int64_t column) FASTGAT_LAMBDA {
      return static_cast<S*>(m.data) + block * m.strides[0] + head * m.strides[1] + row * m.strides[2] +
             column * m.strides[3];
    };
    // An inner axis of length 0 still has one run, which writes the bias or zeros.
    for (int64_t k = 0; k == 0 || k < p.inner; k += kRun) {
      const int64_t inner = std::min(kRun, p.inner - k);
      int64_t n = 0;
      const auto take = [&](auto zero, auto vectors, int64_t least) FASTGAT_LAMBDA {
        constexpr int kPitch = decltype(vectors)::value * kLanes<decltype(zero)>;
        for (; p.columns - n >= least; n += kPitch) {
          const int64_t columns = std::min<int64_t>(kPitch, p.columns - n);
          const S* bias = p.bias && k == 0 ? static_cast<const S*>(p.bias) + n : nullptr;
          Panel<S> panel{at(p.a, begin, k),
                         at(p.b, k, n),
                         bias,
                         at(p.c, begin, 0) + n,
                         p.a.strides[2],
                         p.a.strides[3],
                         b_row,
                         p.c.strides[2],
                         inner,
                         columns,
                         p.adds || k > 0};
          // A copy pays if many rows of b, which may share few cache sets, are read for several tiles.
          if (b_column != 1 || columns < kPitch || (rows > kRowsInTile && inner > 16)) {
            pack<kPitch>(panel.b, b_row, b_column, inner, columns, packed);
            panel.b = packed, panel.b_row = kPitch;
          }
          multiply_panel<decltype(zero), decltype(vectors)::value>(panel, rows);
        }
      };
      take(V{}, std::integral_constant<int, 2>{}, 2 * kLanes<V>);
      if constexpr (kLanes<V> > kLanes<N>) take(V{}, std::integral_constant<int, 1>{}, kLanes<V>);
      take(N{}, std::integral_constant<int, 1>{}, 1);
    }
  }
}

template void multiply_rows<float>(const Products&, int64_t, int64_t, int64_t);
template void multiply_rows<double>(const Products&, int64_t, int64_t, int64_t);

}  // namespace fastgat::cpu::FASTGAT_ISA
