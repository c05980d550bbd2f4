// Joins the partial results that the chunks of a hub leave.
#pragma once

#include "common/softmax.h"
#include "cpu/kernels.h"
#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// to[0:count] = the sum over a hub's chunks of factor(chunk) * partial[offset:offset + count].
template <class S, class T, class Factor>
void merge_chunks(const Hub& hub, int64_t offset, int64_t count, T* to, Factor factor) {
  const auto sum = [&](int64_t column, auto get) FASTGAT_LAMBDA {
    const S* partial = static_cast<const S*>(hub.partials);
    auto total = -decltype(get(partial)){};  // so that a single chunk keeps its bits, even those of -0
    for (int64_t c = 0; c < hub.chunks; ++c, partial += hub.stride)
      total += get(partial + offset + column) * factor(partial);
    return total;
  };
  int64_t column = 0;
  for (; column + kLanes<Wide<S>> <= count; column += kLanes<Wide<S>>) {
    store(to + column, sum(column, [](const S* at) FASTGAT_LAMBDA { return load<Wide<S>>(at); }));
  }
  for (; column < count; column += kLanes<Narrow<S>>) {
    const int64_t lanes = std::min<int64_t>(count - column, kLanes<Narrow<S>>);
    store_first(to + column,
                sum(column, [&](const S* at) FASTGAT_LAMBDA { return load_first<Narrow<S>>(at, lanes); }),
                lanes);
  }
}

template <class S, class T>
void add_chunks(const Hub& hub, int64_t offset, int64_t count, T* to) {
  merge_chunks<S>(hub, offset, count, to, [](const S*) { return S(1); });
}

// One head's softmax, from each chunk's `max` and `sum`. A chunk without a finite score has the
// max -inf. Each max is replaced by the factor that the chunk's sums need. That includes the
// division by the softmax's sum, as large values would overflow if they were added first.
template <class S>
Softmax<S> merge_softmax(const Job& job, const Hub& hub, int64_t head) {
  S* partials = static_cast<S*>(hub.partials);
  const int64_t max = job.partial.max + head, sum = job.partial.sum + head;
  auto softmax = Softmax<S>::empty();
  for (int64_t c = 0; c < hub.chunks; ++c) softmax.raise_max(partials[c * hub.stride + max]);
  for (int64_t c = 0; c < hub.chunks; ++c) {
    S* partial = partials + c * hub.stride;
    partial[max] = std::exp(partial[max] - softmax.shift());  // now the chunk's factor
    softmax.sum += partial[max] * partial[sum];
  }
  for (int64_t c = 0; c < hub.chunks; ++c) partials[c * hub.stride + max] *= softmax.inverse_sum();
  return softmax;
}

template <class T, bool kSources>
void gradients_merge(const Job& job, const Hub& hub) {
  using S = Sum<T>;
  const Problem& p = job.problem;
  const View& own = kSources ? job.grads.in.src : job.grads.in.dst;
  if (kSources) {
    add_chunks<S>(hub, job.partial.value, p.heads * p.width, job.grads.in.value.row<T>(hub.sample, hub.row));
  }
  if (!kSources && p.projected.features) {
    add_chunks<S>(hub, job.partial.attr, p.heads * p.projected.features,
                  p.projected.d_query.row<S>(hub.sample, hub.row));
  }
  if (p.has_channels()) {
    add_chunks<S>(hub, job.partial.features, p.heads * p.channels, own.row<T>(hub.sample, hub.row));
  } else if (kSources) {
    add_chunks<S>(hub, job.partial.d_score, p.heads, own.row<S>(hub.sample, hub.row));
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA
