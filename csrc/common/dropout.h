// Dropout as a hash of (seed, sample, edge id, head): no mask is stored, and every backend drops the same
// edges. U is uint32_t or a SIMD vector of it. The multipliers are those of Wellons' hash prospector.
#pragma once

#include "common/problem.h"

namespace fastgat {

constexpr uint32_t kGolden = 0x61C88647;

// Only the high bits are well mixed, and only they matter in a comparison with a threshold.
template <class U>
FASTGAT_INLINE U mix(U x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  return (x ^ (x >> 15)) * 0x735A2D97u;
}

// The part of the hash that does not depend on the edge.
template <class U>
FASTGAT_INLINE U dropout_salt(int64_t seed, int64_t sample, U head) {
  return mix<U>(mix<uint32_t>(uint32_t(seed + sample)) ^ (uint32_t(seed >> 32) + head * kGolden));
}

// Spreads consecutive ids over all 32 bits. Without it, ids a power of two apart are dropped together.
FASTGAT_INLINE uint32_t dropout_word(int64_t edge_id) {
  return uint32_t(edge_id) * kGolden + uint32_t(edge_id >> 32);
}

template <class U, class Word>
FASTGAT_INLINE U dropout_hash(U salt, Word word) {
  return mix<U>(salt ^ word);
}

}  // namespace fastgat
