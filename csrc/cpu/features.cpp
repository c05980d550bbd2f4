#include "cpu/features.h"

#include <atomic>
#include <cstring>

#include "cpu/isa.h"
#include "cpu/threads.h"

namespace fastgat::cpu {
namespace {

// Enough elements in a task to hide its hand-over.
constexpr int64_t kTaskElements = 1 << 15;

int64_t rows_in_task(int64_t columns) { return kTaskElements / (columns + 1) + 1; }

// Calls f(first of a row's given edges, their end, its new loop or -1, the number that its mean divides by).
template <class F>
void for_rows(const Rows& by_dst, const int32_t* origin, int64_t features, int threads, F f) {
  constexpr int64_t kUsualDegree = 16;
  parallel_ranges(
      by_dst.count, rows_in_task(kUsualDegree * features), threads, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          // A row's edges are in the order of the list, so a new loop is its last.
          const int32_t *first = by_dst.edge + by_dst.ptr[row], *stop = by_dst.edge + by_dst.ptr[row + 1];
          const int64_t loop = first < stop && origin[stop[-1]] < 0 ? *--stop : -1;
          f(first, stop, loop, std::max<int64_t>(stop - first, 1));
        }
      });
}

// Calls f(zero, get, set) on a row's columns, 16 bytes at a time and then one by one.
template <class S, class F>
void for_pieces(int64_t columns, F f) {
  const auto visit = [&](int64_t column, auto zero) {
    const auto get = [=](const S* row) {
      auto piece = zero;
      return std::memcpy(&piece, row + column, sizeof piece), piece;
    };
    f(zero, get, [=](S* row, decltype(zero) piece) { std::memcpy(row + column, &piece, sizeof piece); });
  };
  typedef S Piece __attribute__((vector_size(16)));
  int64_t column = 0;
  for (constexpr int64_t kStep = 16 / sizeof(S); column + kStep <= columns; column += kStep)
    visit(column, Piece{});
  for (; column < columns; ++column) visit(column, S{});
}

}  // namespace

NonZeros::NonZeros(const char* matrix, int64_t size, int64_t rows, int64_t columns, int64_t stride,
                   int64_t limit, int threads)
    : size_(size) {
  const Kernels& build = kernels();
  const EdgeTest is_not_zero{false, int64_t(~uint64_t(0) >> (65 - 8 * size)), 0};
  const int64_t grain = 8 * rows_in_task(columns), words = divide_up(columns, 32);
  blocks_.resize(divide_up(rows, grain));
  std::atomic<int64_t> room = limit;
  const auto list = [&](auto element, int64_t begin, int64_t end) {
    Block block;
    std::vector<uint32_t> bits(words);
    for (int64_t row = begin; row < end; ++row) {
      const char* from = matrix + row * stride;
      build.pack_row(from, size, columns, is_not_zero, bits.data());
      size_t at = block.columns.size();
      const size_t total = at + build.count_bits(bits.data(), words);
      block.columns.resize(total), block.rows.resize(total, row), block.values.resize(total * sizeof element);
      for (int64_t w = 0; w < words; ++w) {
        for (uint32_t word = bits[w]; word; word &= word - 1, ++at) {
          const int64_t column = block.columns[at] = 32 * w + __builtin_ctz(word);
          std::memcpy(&block.values[at * sizeof element], from + column * sizeof element, sizeof element);
        }
      }
    }
    room -= block.columns.size();
    blocks_[begin / grain] = std::move(block);
  };
  parallel_ranges(rows, grain, threads, [&](int64_t begin, int64_t end) {
    try {
      if (room < 0) return;
      size == 2   ? list(int16_t{}, begin, end)
      : size == 4 ? list(float{}, begin, end)
                  : list(double{}, begin, end);
    } catch (const std::bad_alloc&) {  // a task must not throw, and the caller can do without a list
      room = -1;
    }
  });
  for (Block& block : blocks_) block.first = count_, count_ += block.columns.size();
  if (room < 0) count_ = -1;
}

void NonZeros::write(int32_t* entries, char* values, int threads) const {
  parallel_for(blocks_.size(), threads, [&](int64_t task, int) {
    const Block& block = blocks_[task];
    std::copy(block.columns.begin(), block.columns.end(), entries + block.first);
    std::copy(block.rows.begin(), block.rows.end(), entries + count_ + block.first);
    std::copy(block.values.begin(), block.values.end(), values + block.first * size_);
  });
}

template <class S>
void add_loops(const Rows& by_dst, const int32_t* origin, int64_t features, const S* given, S* out,
               int threads) {
  for_rows(by_dst, origin, features, threads, [=](auto* first, auto* stop, int64_t loop, S count) {
    for_pieces<S>(features, [&](auto total, auto get, auto set) {
      for (auto* edge = first; edge < stop; ++edge) {
        const auto piece = get(given + origin[*edge] * features);
        set(out + *edge * features, piece), total += piece;
      }
      if (loop >= 0) set(out + loop * features, total / count);
    });
  });
}

template <class S>
void pass_loops_back(const Rows& by_dst, const int32_t* origin, int64_t features, const S* d_out, S* d_given,
                     int threads) {
  for_rows(by_dst, origin, features, threads, [=](auto* first, auto* stop, int64_t loop, S count) {
    for_pieces<S>(features, [&](auto zero, auto get, auto set) {
      const auto share = loop >= 0 ? get(d_out + loop * features) / count : zero;
      for (auto* edge = first; edge < stop; ++edge)
        set(d_given + origin[*edge] * features, get(d_out + *edge * features) + share);
    });
  });
}

template void add_loops(const Rows&, const int32_t*, int64_t, const float*, float*, int);
template void add_loops(const Rows&, const int32_t*, int64_t, const double*, double*, int);
template void pass_loops_back(const Rows&, const int32_t*, int64_t, const float*, float*, int);
template void pass_loops_back(const Rows&, const int32_t*, int64_t, const double*, double*, int);

}  // namespace fastgat::cpu
