// Finds the rows whose score gradients GAT's fast path must find again, edge by edge.
//
// The fast path takes a source's gradient as a difference of two sums, which carries the rounding of those
// sums. That is harmless unless they cancel: where one source has most of its targets' attention, or the
// values share a large mean. So each source notes its doubt, the size of what was subtracted, and is doubtful
// if that is large beside the largest gradient of its sample and head. Maxima do not depend on the threads'
// order.
#pragma once

#include <cmath>
#include <cstring>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace fastgat::cpu {

// A flag for each sample and row. Both are empty if no source is doubtful.
struct DoubtfulRows {
  std::vector<uint8_t> sources, their_targets;
};

// The first flag that is set, or `end`.
template <class Flag>
Flag* next_marked(Flag* begin, Flag* end) {
  const void* found = std::memchr(begin, true, end - begin);
  return found ? begin + (static_cast<const uint8_t*>(found) - begin) : end;
}

class Doubts {
 public:
  Doubts(const Job& job, int threads)
      : job_(job),
        p_(job.problem),
        threads_(threads),
        thread_size_(p_.batch * 2 * job.pitch + kMaxLanes),  // no two threads share a cache line
        doubts_(p_.batch * p_.by_src.count * p_.heads * sizeof(float)),
        peaks_(threads * thread_size_) {}

  View view() const { return {doubts_.data(), p_.by_src.count * p_.heads, p_.heads, 1}; }
  // For each sample, the largest finite |d_score_src| of each head and then its largest doubt.
  float* peaks(int thread) { return peaks_.data() + thread * thread_size_; }

  // The tiles see only the chunks of a hub, so its peaks are noted after their merge.
  void note_hub(const Hub& hub) {
    float* peak = peaks(0) + hub.sample * 2 * job_.pitch;
    for (int64_t head = 0; head < p_.heads; ++head) {
      const float size = std::abs(job_.grads.in.src.row<float>(hub.sample, hub.row)[head]);
      if (std::isfinite(size)) peak[head] = std::max(peak[head], size);
      float& doubt = peak[job_.pitch + head];
      doubt = std::max(doubt, view().row<float>(hub.sample, hub.row)[head]);
    }
  }

  DoubtfulRows doubtful_rows() {
    float* all = peaks(0);
    for (int thread = 1; thread < threads_; ++thread) {
      for (int64_t i = 0; i < thread_size_; ++i) all[i] = std::max(all[i], peaks(thread)[i]);
    }
    DoubtfulRows rows;
    const Rows& by_src = p_.by_src;
    for (int64_t sample = 0; sample < p_.batch; ++sample) {
      const float* largest = all + sample * 2 * job_.pitch;
      if (!is_doubtful(largest + job_.pitch, largest)) continue;
      rows.sources.resize(p_.batch * by_src.count), rows.their_targets.resize(p_.batch * p_.by_dst.count);
      uint8_t* sources = &rows.sources[sample * by_src.count];
      mark_sources(view().row<float>(sample, 0), largest, sources);
      for (uint8_t *at = sources, *end = at + by_src.count; (at = next_marked(at, end)) < end; ++at) {
        for (int64_t slot = by_src.ptr[at - sources]; slot < by_src.ptr[at - sources + 1]; ++slot)
          rows.their_targets[sample * p_.by_dst.count + by_src.neighbor[slot]] = true;
      }
    }
    return rows;
  }

 private:
  // A run's sums are off by about an ulp of the doubt. A higher ratio repeats fewer rows, and lets that many
  // ulps of the largest gradient through.
  static constexpr float kMaxRatio = 2;

  bool is_doubtful(const float* doubts, const float* largest) const {
    int count = 0;
    for (int64_t head = 0; head < p_.heads; ++head) count += doubts[head] > kMaxRatio * largest[head];
    return count;
  }

  // Few rows are doubtful, so several are first compared at once with the least of the heads' limits.
  void mark_sources(const float* doubts, const float* largest, uint8_t* flags) const {
    constexpr int64_t kRows = 8, kTaskRows = 4096;
    const int64_t heads = p_.heads;
    const float least = kMaxRatio * *std::min_element(largest, largest + heads);
    parallel_ranges(p_.by_src.count, kTaskRows, threads_, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin; first < end; first += kRows) {
        const int64_t last = std::min(first + kRows, end);
        int above = last - first < kRows;
        for (int64_t head = 0; head < heads && last - first == kRows; ++head) {
          for (int i = 0; i < kRows; ++i) above |= doubts[first * heads + head * kRows + i] > least;
        }
        for (int64_t row = first; above && row < last; ++row)
          flags[row] = is_doubtful(doubts + row * heads, largest);
      }
    });
  }

  const Job& job_;
  const Problem& p_;
  int threads_;
  int64_t thread_size_;
  Buffer doubts_;
  std::vector<float> peaks_;
};

}  // namespace fastgat::cpu
