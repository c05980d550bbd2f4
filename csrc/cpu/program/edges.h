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

  // Fills a span with `count` slots from `first` on. `row` is the first one's, and becomes the last one's.
  void fill(Span& span, int64_t first, int64_t count, int64_t& row) const {
    int64_t *own = span.index[place], *neighbor = span.index[other()], *edge = span.index[kEdge];
    span.count = count;
    // Each row marks its first slot. A loop over each row's slots would end where the processor cannot guess.
    std::fill_n(own, count, row);
    while (begin(row + 1) < first + count) ++row, own[std::max<int64_t>(begin(row) - first, 0)] = row;
    if (rows.ptr) {
      for (int64_t k = 0, latest = 0; k < count; ++k) {
        own[k] = latest = std::max(latest, own[k]);
        neighbor[k] = rows.neighbor[first + k], edge[k] = rows.edge[first + k];
      }
      return;
    }
    for (int64_t k = 0, latest = 0; k < count; ++k) {
      own[k] = latest = std::max(latest, own[k]), neighbor[k] = first + k - latest * others;
      edge[k] = place == kDst ? first + k : neighbor[k] * rows.count + latest;
    }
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

  // The number of edges from the sources of range j to the targets of range k.
  int64_t size(int64_t k, int64_t j) const {
    if (by_dst_.rows.ptr) return starts_[k * count_ + j + 1] - starts_[k * count_ + j];
    return (cut(kDst, k + 1) - cut(kDst, k)) * (cut(kSrc, j + 1) - cut(kSrc, j));
  }

  // Fills a span with `count` of those edges, from the `first` on.
  void fill(Span& span, int64_t k, int64_t j, int64_t first, int64_t count) const {
    int64_t *dst = span.index[kDst], *src = span.index[kSrc], *edge = span.index[kEdge];
    span.count = count;
    if (by_dst_.rows.ptr) {
      const Entry* entries = sorted_.data<Entry>() + starts_[k * count_ + j] + first;
      for (int64_t e = 0; e < count; ++e)
        dst[e] = entries[e].dst, src[e] = entries[e].src, edge[e] = entries[e].edge;
      return;
    }
    const int64_t low = cut(kSrc, j), high = cut(kSrc, j + 1), sources = by_dst_.others;
    int64_t target = cut(kDst, k) + first / (high - low), source = low + first % (high - low);
    for (int64_t e = 0; e < count; ++e) {
      dst[e] = target, src[e] = source, edge[e] = target * sources + source;
      if (++source == high) source = low, ++target;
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
