// GAT's fast path, for calls with narrow heads. A score's gradient is linear in the features, so the
// dot products of sparse/backward.h move out of the loop over edges. With P the softmax and k the product of
// dropout's factor and edge_weight:
//
//   delta_i       = <d_out_i, Σ_j P_ij k_ij value_j>
//   d_score_dst_i = (slope_above - slope_below) <d_out_i, Σ_j (a_ij - Σ_l P_il a_il) P_ij k_ij value_j>
//   d_score_src_j = <value_j, Σ_i slope_ij P_ij k_ij d_out_i> - Σ_i slope_ij P_ij delta_i
//
// Here a is 1 above the activation's bend and 0 below. Where the last line cancels, exact.h takes over.
// Forward can find the first two sums on its way. If it saves them, backward goes over the edges once.
#include "cpu/simd/additive/exact.h"
#include "cpu/simd/additive/merged.h"
#include "cpu/simd/additive/sums.h"
#include "cpu/simd/additive/term_gradients.h"
#include "cpu/simd/sparse/merge.h"

namespace fastgat::cpu::FASTGAT_ISA {
namespace additive {
namespace {

template <class T, int kPitch>
FASTGAT_INLINE Summing<T> summing(const Job& job, const Heads<float, kPitch>& heads, const View& features,
                                  const Scratch& scratch) {
  const int64_t width = job.problem.width;
  return {heads.tile,
          heads.count,
          width,
          rows_of<const T>(features, heads.tile.sample, 0, heads.first * width),
          Weights(scratch),
          kPitch};
}

// Fills `found`, and `out` if it is present. A chunk fills its partial results instead.
template <class T, int kPitch>
void attend(const Job& job, const Heads<float, kPitch>& heads, const Scratch& scratch, const View& out,
            const Found& found) {
  const Tile& tile = heads.tile;
  RowSums rows[kTileRows];
  Summing<T> x = summing<T>(job, heads, job.problem.in.value, scratch);
  copy_terms(job, heads, scratch);
  if (tile.partial) {
    weigh_targets(job, heads, scratch, rows);
    heads.partial(job.partial.max) = rows->shift;
    heads.partial(job.partial.sum) = rows->sum;
    heads.partial(job.partial.sloped_sum) = rows->sloped_sum;
    const Found partial = Found::in_partial(job, tile.partial, heads.first);
    x.raw = partial.raw;
    if (found.centred) x.sloped = partial.centred;
    return sum_features(x);
  }
  x.result = rows_of<T>(out, tile.sample, tile.first_row, heads.first * x.width, job.streams);
  if constexpr (kMayMerge<T, kPitch>) {
    if (are_eights(job, heads) && has_whole_scores(job, heads)) {
      const auto plain = found.raw ? attend_merged<true, false> : attend_merged<false, false>;
      const auto with_terms = found.raw ? attend_merged<true, true> : attend_merged<false, true>;
      return (Terms(job, scratch).change_scores() ? with_terms : plain)(job, heads, scratch, x.result, found);
    }
  }
  weigh_targets(job, heads, scratch, rows);
  N *scale = static_cast<N*>(scratch.scales), *centre = static_cast<N*>(scratch.centres);
  for (int64_t r = 0; r < tile.rows; ++r) {
    const RowFactors factors = found.note(heads, r, rows[r]);
    scale[r] = factors.scale, centre[r] = factors.centre;
  }
  x.raw = found.raw, x.sloped = found.centred, x.scale = scale, x.centre = centre;
  sum_features(x);
}

// What `attend` does for a whole row, from a hub's chunks. `found` may lie in the first of them.
template <class T>
void attend_hub(const Job& job, const Hub& hub, const View& out, const Found& found) {
  const int64_t width = job.problem.width;
  for (int64_t head = 0; head < job.problem.heads; ++head) {
    const Softmax<float> softmax = merge_softmax<float>(job, hub, head);
    const float inverse_sum = softmax.inverse_sum();
    const int64_t column = head * width;
    const auto merge = [&](int64_t offset, int64_t count, auto* to) {
      merge_chunks<float>(hub, offset, count, to,
                          [&](const float* partial) { return partial[job.partial.max + head]; });
    };
    if (out) merge(job.partial.value + column, width, out.row<T>(hub.sample, hub.row) + column);
    if (found.raw) {
      float all, above, *raw = found.raw.data + column, *centred = found.centred.data + column;
      merge(job.partial.sum + head, 1, &all), merge(job.partial.sloped_sum + head, 1, &above);
      merge(job.partial.value + column, width, raw);
      merge(job.partial.features + column, width, centred);
      const float centre = ratio(above, all);
      for (int64_t d = 0; d < width; ++d) centred[d] -= centre * raw[d];
    }
    if (found.shift) found.shift.data[head] = softmax.shift(), found.inverse_sum.data[head] = inverse_sum;
  }
}

// Writes d_score_dst and the records of the tile's targets.
template <class T, int kPitch>
void record(const Job& job, const Heads<float, kPitch>& given, const Found found) {
  const Heads<float, kPitch> heads = given;
  const Tile& tile = heads.tile;
  const int64_t width = job.problem.width;
  const auto d_out = rows_of<const T>(job.grads.out, tile.sample, tile.first_row, heads.first * width);
  const auto dst = heads.scores(job.problem.in.dst), d_dst = heads.scores(job.grads.in.dst);
  const float bend = job.problem.slope_above - job.problem.slope_below;
  float* records = records_of(job, tile.sample, heads.first) + tile.first_row * kFields * kPitch;
  for (int64_t r = 0; r < tile.rows; ++r) {
    d_out.prefetch_after(r, heads.count * width);
    const N inverse_sum = heads.get({found.inverse_sum.data, found.inverse_sum.stride}, r);
    const auto dots = [&](Strided<float> sums) FASTGAT_LAMBDA {
      sums.prefetch_after(r, heads.count * width);
      const N all = head_dots<kPitch>(d_out[r], sums[r], heads.count, width);
      return inverse_sum == 0 ? N{} : all;  // a node without edges may hold NaN
    };
    const auto put = [&](Field field, N v)
                         FASTGAT_LAMBDA { store_first(records + (r * kFields + field) * kPitch, v, kPitch); };
    put(kScore, heads.get(dst, tile.first_row + r));
    put(kShift, heads.get({found.shift.data, found.shift.stride}, r));
    put(kInverseSum, inverse_sum);
    put(kDelta, dots(found.raw));
    heads.set(d_dst, tile.first_row + r, dots(found.centred) * bend);
  }
}

template <class T, int kPitch>
void forward_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  for_heads<float, kPitch>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    attend<T>(job, heads, scratch, job.result, Found::saved(job, tile.sample, tile.first_row, heads.first));
  });
}

template <class T>
void forward_merge(const Job& job, const Hub& hub) {
  attend_hub<T>(job, hub, job.result, Found::saved(job, hub.sample, hub.row, 0));
}

// Sums that were not saved are found again, to the same bits.
template <class T, int kPitch>
void deltas_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  for_heads<float, kPitch>(job, tile, false, [&](const auto& heads) FASTGAT_LAMBDA {
    const Found found = job.problem.sums ? Found::saved(job, tile.sample, tile.first_row, heads.first)
                                         : Found::in_scratch(scratch, heads.count * job.problem.width);
    if (!job.problem.sums) attend<T>(job, heads, scratch, {}, found);
    if (!tile.partial) record<T>(job, heads, found);
  });
}

template <class T, int kPitch>
void deltas_merge(const Job& job, const Hub& hub) {
  if (!job.problem.sums) attend_hub<T>(job, hub, {}, Found::in_partial(job, hub.partials, 0));
  for_heads<float, kPitch>(job, Tile{hub.sample, hub.row, 1}, false, [&](const auto& heads) FASTGAT_LAMBDA {
    record<T>(job, heads,
              job.problem.sums ? Found::saved(job, hub.sample, hub.row, heads.first)
                               : Found::in_partial(job, hub.partials, heads.first));
  });
}

// Raises the thread's `Doubts::peaks` by a tile of whole rows.
template <int kPitch>
FASTGAT_INLINE void note_peaks(const Job& job, const Heads<float, kPitch>& heads, const Scratch& scratch) {
  const Tile& tile = heads.tile;
  if (tile.partial) return;
  const auto d_src = heads.scores(job.grads.in.src), doubts = heads.scores(job.doubts);
  float* peaks = scratch.peaks + tile.sample * 2 * job.pitch + heads.first;
  N largest = load<N>(peaks), doubt = load<N>(peaks + job.pitch);
  for (int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    const N size = magnitude(heads.get(d_src, row));
    largest = larger(size < INFINITY ? size : N{}, largest), doubt = larger(heads.get(doubts, row), doubt);
  }
  store(peaks, largest), store(peaks + job.pitch, doubt);
}

// Writes d_value, d_score_src and the doubts of a tile of sources.
template <class T, int kPitch>
FASTGAT_INLINE void pass_to_sources(const Job& job, const Heads<float, kPitch>& heads, const Scratch& scratch,
                                    const Runs& runs) {
  if constexpr (kMayMerge<T, kPitch>) {
    const auto merged = backward_has_terms(job, scratch) ? sources_merged<true> : sources_merged<false>;
    if (are_eights(job, heads)) return merged(job, heads, scratch, runs);
  }
  const Tile& tile = heads.tile;
  N* offsets = static_cast<N*>(scratch.offsets);
  Summing<T> x = summing<T>(job, heads, job.grads.out, scratch);
  const int64_t column = heads.first * x.width, columns = x.heads * x.width;
  const auto d_value = rows_of<T>(job.grads.in.value, tile.sample, tile.first_row, column, job.streams);
  const Found of_runs = Found::in_scratch(scratch, columns);
  x.tile.ptr = runs.ptr, x.tile.rows = runs.count, x.sloped = of_runs.centred;
  if (runs.count == tile.rows && !tile.partial) {
    x.result = d_value;
  } else {
    x.raw = of_runs.raw;
  }
  const auto value = rows_of<const T>(job.problem.in.value, tile.sample, tile.first_row, column);
  x.wanted = value, x.row_of = runs.row;
  weigh_sources(job, heads, scratch, runs, offsets);
  sum_features(x);

  const auto d_src = heads.scores(job.grads.in.src), doubts = heads.scores(job.doubts);
  for (int64_t r = 0, run = 0; r < tile.rows; ++r) {
    const int64_t first = run;
    SourceScore score{};
    do {
      score.add_run(head_dots<kPitch>(value[r], x.sloped[run], x.heads, x.width), offsets[run]);
    } while (runs.ptr[++run] < tile.end(r));
    const auto add_runs = [&](auto* to) {
      add_chunks<float>({0, 0, run - first, x.raw[first], columns}, 0, columns, to);
    };
    if (tile.partial) {
      heads.partial(job.partial.d_score) = score.gradient;
      heads.partial(job.partial.doubt) = score.doubt;
      add_runs(Found::in_partial(job, tile.partial, heads.first).raw.data);
    } else {
      heads.set(d_src, tile.first_row + r, tile.begin(r) < tile.end(r) ? score.gradient : N{});
      heads.set(doubts, tile.first_row + r, score.doubt);
      if (x.raw) add_runs(d_value[r]);
    }
  }
}

template <class T, int kPitch>
void sources_tile(const Job& job, const Tile& tile, const Scratch& scratch) {
  const Runs runs(tile);
  for_heads<float, kPitch>(job, tile, true, [&](const auto& heads) FASTGAT_LAMBDA {
    copy_terms(job, heads, scratch);
    pass_to_sources<T>(job, heads, scratch, runs);
    note_peaks(job, heads, scratch);
    if (!TermFactors::are_wanted(job)) return;
    const int64_t width = job.problem.width, column = heads.first * width;
    float* dots = static_cast<float*>(scratch.g);
    find_edge_dots<T, kPitch>(
        tile, rows_of<const T>(job.problem.in.value, tile.sample, tile.first_row, column),
        rows_of<const T>(job.grads.out, tile.sample, 0, column), heads.count, width, dots);
    pass_to_terms(job, heads, scratch, dots);
  });
}

template <class T>
void sources_merge(const Job& job, const Hub& hub) {
  gradients_merge<T, true>(job, hub);
  const float* chunks = static_cast<const float*>(hub.partials) + job.partial.doubt;
  float* doubts = job.doubts.row<float>(hub.sample, hub.row);
  for (int64_t head = 0; head < job.problem.heads; ++head) {
    doubts[head] = 0;
    for (int64_t c = 0; c < hub.chunks; ++c)
      doubts[head] = std::max(doubts[head], chunks[c * hub.stride + head]);
  }
}

// With the least pitch that holds the heads.
template <class T, int kPitch = 1>
AttentionKernels passes(int64_t heads) {
  if constexpr (kPitch < kLanes<N>) {
    if (heads > kPitch) return passes<T, 2 * kPitch>(heads);
  }
  AttentionKernels k{};
  k.forward = {forward_tile<T, kPitch>, forward_merge<T>};
  k.deltas = {deltas_tile<T, kPitch>, deltas_merge<T, kPitch>};
  k.sources = {sources_tile<T, kPitch>, sources_merge<T>};
  k.exact_deltas = {exact_deltas_tile<T>, FASTGAT_ISA::deltas_merge<float>};
  k.exact_sources = {exact_sources_tile<T>, exact_sources_merge};
  return k;
}

}  // namespace
}  // namespace additive

AttentionKernels additive_attention(const Problem& p) {
  if (p.dtype == DType::kFloat32) return additive::passes<float>(p.heads);
  return p.dtype == DType::kFloat16 ? additive::passes<Float16>(p.heads)
                                    : additive::passes<BFloat16>(p.heads);
}

}  // namespace fastgat::cpu::FASTGAT_ISA
