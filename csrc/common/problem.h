// One attention problem, as plain views of memory that Python owns and has checked.
// fastgat/backends/interface.py states the layouts.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define FASTGAT_INLINE __host__ __device__ __forceinline__
#elif defined(__SANITIZE_ADDRESS__)
#define FASTGAT_INLINE inline  // instrumenting every inlined copy would take many minutes
#else
#define FASTGAT_INLINE inline __attribute__((always_inline))
#endif

namespace fastgat {

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16 };

// The half types are storage only: kernels widen them on load.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
struct SumType {
  using type = float;
};
template <>
struct SumType<double> {
  using type = double;
};
// The type of scores, weights and sums for features stored as T.
template <class T>
using Sum = typename SumType<T>::type;

// Calls f with a value of the storage type.
template <class F>
auto with_dtype(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kFloat64:
      return f(double{});
    case DType::kFloat16:
      return f(Float16{});
    case DType::kBFloat16:
      return f(BFloat16{});
    default:
      return f(float{});
  }
}

// A tensor [batch, rows, heads, ...]; a row is a node or an edge id. Strides count elements.
struct View {
  void* data = nullptr;
  int64_t batch_stride = 0, row_stride = 0, head_stride = 0;

  FASTGAT_INLINE explicit operator bool() const { return data != nullptr; }
  template <class T>
  FASTGAT_INLINE T* row(int64_t sample, int64_t index) const {
    return static_cast<T*>(data) + sample * batch_stride + index * row_stride;
  }
};

// Edges sorted by one end: node i has the slots ptr[i] to ptr[i + 1].
struct Rows {
  const int32_t *ptr, *neighbor, *edge;
  int64_t count;
  const int32_t* plan = nullptr;  // for a GPU: see fastgat/graph/plan.py. Without one, item i is row i.
  int64_t chunks = 0;             // of hubs, in the plan
};

// The differentiable arguments, or their gradients. If the score has channels, src, dst and edge_term are
// features. edge_attr is [batch, edge ids, F] in the sum type, and has no head stride.
struct Inputs {
  View value, src, dst, att, edge_term, edge_bias, edge_weight, edge_attr;
};

// Each is [batch, num_dst, heads, F]. `Projected` in fastgat/backends/interface.py states their meaning.
struct Projected {
  View query, sums, d_sums, d_query;
  int64_t features = 0;  // F, and 0 without edge_attr
};

// GATv2's edge_key, and its gradient if that is wanted. Both are contiguous [H, C, F] in the sum type, with C
// as the caller gave it, though the features' channels may be padded.
struct GivenKey {
  void *data = nullptr, *gradient = nullptr;
  int64_t channels = 0, features = 0;
};

struct DropoutRule {
  const int64_t* seed = nullptr;  // in the tensors' memory; null without dropout
  uint32_t threshold = 0;         // a weight is kept if its hash is at least this
  double scale = 1;
};

struct Problem {
  DType dtype;
  int score;  // a position in the list of scores/scores.h
  int64_t batch, num_edges, heads;
  int64_t width;     // D
  int64_t channels;  // C, and 0 for a score without channels
  bool is_dense;     // whether an edge's id is dst * num_src + src, and not its position
  Rows by_dst, by_src;
  Inputs in;
  View stats;  // [batch, num_dst, 2, heads]: a row's shift, then 1 / its sum
  View sums;   // [batch, num_dst, 2, heads * width]: what GAT's fast path saves, where that pays
  Projected projected;
  double slope_above, slope_below, scale;
  DropoutRule dropout;

  FASTGAT_INLINE bool has_channels() const { return channels > 0; }
  FASTGAT_INLINE bool is_plain() const {
    return !in.edge_term && !in.edge_bias && !in.edge_weight && !in.edge_attr;
  }
};

struct Gradients {
  View out, attention;  // given; attention may be absent
  Inputs in;            // to fill; edge terms may be absent
};

}  // namespace fastgat
