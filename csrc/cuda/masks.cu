// The bits of a dense graph: packing them from an adjacency, and turning them round for a walk over sources.
#include "cuda/launch.cuh"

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

// A thread collects one column's bits from 32 rows. Its neighbours take the next columns, and so load the
// same words.
__global__ void __launch_bounds__(kBlock)
    transpose_bits(const Mask mask, int64_t samples, int64_t rows, uint32_t* turned) {
  const int64_t blocks = (rows + 31) / 32;
  for (int64_t i = first_index(); i < samples * blocks * mask.columns; i += index_step()) {
    const int64_t column = i % mask.columns, block = i / mask.columns % blocks;
    const int64_t sample = i / mask.columns / blocks;
    const uint32_t* from = mask.row(sample, block * 32) + column / 32;
    uint32_t word = 0;
#pragma unroll 8
    for (int bit = 0; bit < 32; ++bit) {
      if (block * 32 + bit < rows) word |= (__ldg(from + bit * mask.row_words()) >> column % 32 & 1) << bit;
    }
    turned[(sample * mask.columns + column) * blocks + block] = word;
  }
}

Mask transposed(Context& context, const Mask& mask, int64_t batch) {
  Mask result = mask;
  result.rows = mask.columns, result.columns = mask.rows, result.is_transposed = true;
  const int64_t samples = mask.is_shared ? 1 : batch, size = samples * result.rows * result.row_words();
  if (!mask.words || !size) return result;
  const auto words = static_cast<uint32_t*>(context.take(size * sizeof(uint32_t)));
  launch(context, flat_grid(context, size), transpose_bits, mask, samples, mask.rows, words);
  result.words = words;
  return result;
}

}  // namespace fastgat::cuda
