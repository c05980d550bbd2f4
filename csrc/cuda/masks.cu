// The bits of a dense graph: packing them from an adjacency, and turning them round for a walk over sources.
#include "cuda/launch.cuh"
#include "cuda/rows.cuh"

namespace fastgat::cuda {

// Words whose entries a thread loads together.
constexpr int kWordsInFlight = 4;

// A warp takes a row, and each of its threads one entry of every 32. U is an unsigned integer of their size.
template <class U>
__global__ void __launch_bounds__(kBlock) pack_rows(const Adjacency adj, uint32_t* words, bool* is_level) {
  const int member = threadIdx.x % kWarp;
  const int64_t row_words = (adj.columns + 31) / 32;
  for (int64_t row = first_index() / kWarp; row < adj.rows; row += index_step() / kWarp) {
    const U* entries = static_cast<const U*>(adj.data) + row * adj.row_stride;
    const int64_t loop = adj.loop_period ? row % adj.loop_period : -1;
    uint32_t any = 0;
    for (int64_t first = 0; first < row_words; first += kWordsInFlight) {
      U loaded[kWordsInFlight];
      FASTGAT_UNROLL
      for (int k = 0; k < kWordsInFlight; ++k) {
        const int64_t column = (first + k) * 32 + member;
        loaded[k] = column < adj.columns ? __ldg(entries + column * adj.column_stride) : 0;
      }
      FASTGAT_UNROLL
      for (int k = 0; k < kWordsInFlight; ++k) {
        const int64_t column = (first + k) * 32 + member;
        const bool is_edge = (loaded[k] & U(adj.magnitude)) && loaded[k] <= U(adj.largest);
        const uint32_t word = __ballot_sync(kWholeWarp, is_edge || (column == loop && loop < adj.columns));
        any |= word;
        if (first + k < row_words && (first + k) % kWarp == member) words[row * row_words + first + k] = word;
      }
    }
    if (!is_level) continue;
    if (member == 0) is_level[row] = !any;
    // A thread overwrites the words that it wrote itself, so the two stores are in order.
    for (int64_t word = member; !any && word < row_words; word += kWarp) {
      words[row * row_words + word] = word + 1 < row_words ? ~0u : ~0u >> (row_words * 32 - adj.columns);
    }
  }
}

void pack(Context& context, const Adjacency& adj, uint32_t* words, bool* is_level) {
  const auto kernel = adj.entry_bytes == 1   ? pack_rows<unsigned char>
                      : adj.entry_bytes == 2 ? pack_rows<unsigned short>
                      : adj.entry_bytes == 4 ? pack_rows<unsigned int>
                                             : pack_rows<unsigned long long>;
  launch(context, flat_grid(context, adj.rows * kWarp), kernel, adj, words, is_level);
}

Transposition take_transposition(Context& context, const Mask& mask, int64_t batch) {
  Mask to = mask;
  to.rows = mask.columns, to.columns = mask.rows, to.is_transposed = true;
  const int64_t size = mask.words ? (mask.is_shared ? 1 : batch) * to.rows * to.row_words() : 0;
  const auto words = size ? static_cast<uint32_t*>(context.take(size * sizeof(uint32_t))) : nullptr;
  to.words = words;
  return {to, words, size};
}

__global__ void __launch_bounds__(kBlock) transpose_mask(const Mask mask, const Transposition transposition) {
  transpose_bits(mask, transposition);
}

Mask transposed(Context& context, const Mask& mask, int64_t batch) {
  const Transposition made = take_transposition(context, mask, batch);
  if (made.size) launch(context, flat_grid(context, made.size), transpose_mask, mask, made);
  return made.mask;
}

}  // namespace fastgat::cuda
