// The attention weights, from the softmax statistics that forward left.
#include "cuda/traverse.cuh"

namespace fastgat::cuda {

template <class V>
struct Weights : PassBase<typename V::T, Walk::kWeights> {
  using S = Sum<typename V::T>;
  using Walker = Edges<V, Walk::kWeights>;
  SavedSoftmax<typename V::T> softmax;

  FASTGAT_DEVICE void begin_item(const Walker& edges) { softmax.load(edges.p, edges.place, edges.span); }

  FASTGAT_DEVICE void visit(const Walker& edges, const typename Walker::Batch& batch) {
    FASTGAT_UNROLL
    for (const auto& edge : batch) {
      if (!edge.is_real || !edges.place.is_leader()) continue;
      *edges.place.scalar(edges.job.result, edge.id) = edges.weighted(edge, softmax(edge.score) * edge.keep);
    }
  }
};

void weights(Context& context, const Attention& call, const View& attention) {
  Job job = make_job(call, 0);
  job.result = attention;
  // A score without channels reads no features, so one thread takes a head.
  if (!call.problem.has_channels()) job.layout.log_group = 0;
  const dim3 grid = share_out_rows(context, job, job.problem.by_dst);
  with_variant<Walk::kWeights>(job,
                               [&](auto v) { launch(context, grid, traverse<Weights<decltype(v)>>, job); });
}

}  // namespace fastgat::cuda
