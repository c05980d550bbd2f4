// The orders in which a sweep visits the edges. Each depends on the graph alone, so sums are taken in the
// same order at any thread count.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/hubs.h"
#include "cpu/program/code.h"
#include "cpu/threads.h"

namespace fastgat::cpu::program {

// The edges, sorted by the end `place`. Without `rows.ptr` they are all pairs, numbered target by target.
struct End {
  Place place;
  Rows rows;
  int64_t others;  // the number of nodes at the other end

  Place other() const { return place == kDst ? kSrc : kDst; }
  int64_t begin(int64_t row) const { return rows.ptr ? rows.ptr[row] : row * others; }
  int64_t degree(int64_t row) const { return begin(row + 1) - begin(row); }
  int64_t slots() const { return begin(rows.count); }
  int64_t row_of(int64_t slot) const {
    return first_where(rows.count, [&](int64_t row) { return begin(row + 1) > slot; });
  }
  int64_t first_row_from(int64_t slot) const {
    return first_where(rows.count, [&](int64_t row) { return begin(row) >= slot; });
  }

  // Appends an edge to a span that has room for it.
  void append(Span& span, int64_t row, int64_t slot) const {
    const int64_t neighbor = rows.ptr ? rows.neighbor[slot] : slot - row * others, at = span.count++;
    span.index[place][at] = row, span.index[other()][at] = neighbor;
    span.index[kEdge][at] = rows.ptr ? rows.edge[slot] : place == kDst ? slot : neighbor * rows.count + row;
  }
};

// One of `count` runs of slots of about equal length. Only a row longer than a run, a hub, is cut.
struct Piece {
  int64_t begin, end;          // its slots
  int64_t first_row, end_row;  // the rows that start in it
  int64_t hub;                 // the row that it takes over from the piece before, or -1

  Piece(const End& by, int64_t k, int64_t count) {
    const int64_t length = (by.slots() + count - 1) / count;
    const auto cut = [&](int64_t slot) {
      if (slot >= by.slots()) return by.slots();
      const int64_t row = by.row_of(slot);
      return by.degree(row) > length ? slot : by.begin(row);
    };
    begin = cut(k * length), end = cut((k + 1) * length);
    first_row = by.first_row_from(begin), end_row = k + 1 == count ? by.rows.count : by.first_row_from(end);
    hub = begin < end && by.begin(first_row) > begin ? first_row - 1 : -1;
  }
};

// For a sweep with totals at both ends. Targets and sources are each cut into `count` ranges with equal
// numbers of edges. The blocks (k, (k + round) % count) of one round share no node, so threads add to both
// ends freely.
class Blocks {
 public:
  Blocks(const End& by_dst, const End& by_src, int64_t count)
      : by_dst_(by_dst), count_(count), sorted_(by_dst.rows.ptr ? by_dst.slots() * sizeof(Entry) : 0) {
    for (const End* by : {&by_dst, &by_src}) {
      std::vector<int64_t>& cuts = cuts_[by->place];
      for (int64_t k = 0; k < count; ++k) cuts.push_back(by->first_row_from(by->slots() * k / count));
      cuts.push_back(by->rows.count);
      for (int64_t k = 0; k < count; ++k) {
        is_even &= (by->begin(cuts[k + 1]) - by->begin(cuts[k])) * count <= 3 * by->slots() / 2;
      }
    }
  }

  bool is_even = true;  // false if a hub leaves one thread with much of the work

  int64_t cut(Place place, int64_t k) const { return cuts_[place][k]; }

  void sort(int threads) {
    const Rows& rows = by_dst_.rows;
    if (!rows.ptr) return;
    std::vector<uint8_t> range(by_dst_.others);
    for (int64_t k = 0; k < count_; ++k)
      std::fill(range.begin() + cut(kSrc, k), range.begin() + cut(kSrc, k + 1), k);
    starts_.resize(count_ * count_ + 1, by_dst_.slots());
    parallel_for(count_, threads, [&](int64_t k, int) {
      const int64_t first = cut(kDst, k), last = cut(kDst, k + 1);
      std::vector<int64_t> next(count_);
      for (int64_t slot = rows.ptr[first]; slot < rows.ptr[last]; ++slot) ++next[range[rows.neighbor[slot]]];
      for (int64_t j = 0, at = rows.ptr[first]; j < count_; ++j) {
        starts_[k * count_ + j] = at, at += next[j], next[j] = starts_[k * count_ + j];
      }
      for (int64_t row = first; row < last; ++row) {
        for (int64_t slot = rows.ptr[row]; slot < rows.ptr[row + 1]; ++slot) {
          const int32_t src = rows.neighbor[slot];
          sorted_.data<Entry>()[next[range[src]]++] = {int32_t(row), src, rows.edge[slot]};
        }
      }
    });
  }

  // Calls f(target, source, edge) on the block's edges, for as long as it returns true.
  template <class F>
  void for_each_edge(int64_t k, int64_t j, F f) const {
    if (by_dst_.rows.ptr) {
      const Entry *entries = sorted_.data<Entry>(), *end = entries + starts_[k * count_ + j + 1];
      for (const Entry* e = entries + starts_[k * count_ + j]; e < end && f(e->dst, e->src, e->edge);) ++e;
      return;
    }
    for (int64_t dst = cut(kDst, k); dst < cut(kDst, k + 1); ++dst) {
      for (int64_t src = cut(kSrc, j), end = cut(kSrc, j + 1); src < end; ++src) {
        if (!f(dst, src, dst * by_dst_.others + src)) return;
      }
    }
  }

 private:
  struct Entry {
    int32_t dst, src, edge;
  };
  End by_dst_;
  int64_t count_;
  std::vector<int64_t> cuts_[3], starts_;
  Buffer sorted_;
};

}  // namespace fastgat::cpu::program
