// The attention weights, from the softmax statistics that forward left.
#include "cuda/traverse.cuh"

namespace fastgat::cuda {

template <class V>
struct Weights : PassBase<typename V::T, Walk::kWeights> {
  using S = Sum<typename V::T>;
  using Walker = Edges<V, Walk::kWeights>;
  SavedSoftmax<typename V::T> softmax;

  FASTGAT_DEVICE void begin_item(const Walker& edges) { softmax.load(edges.p, edges.lane, edges.span); }

  FASTGAT_DEVICE void visit(const Walker& edges, const typename Walker::Batch& batch) {
    FASTGAT_UNROLL
    for (const auto& edge : batch) {
      if (!edge.is_real || !edges.lane.is_leader()) continue;
      *edges.lane.scalar(edges.job.result, edge.id) = edges.weighted(edge, softmax(edge.score) * edge.keep);
    }
  }
};

void weights(Context& context, const Problem& p, const View& attention) {
  Job job = make_job(p, 0);
  job.result = attention;
  if (!p.has_channels()) job.layout.log_group = 0;  // it reads no features, so one thread takes a head
  const dim3 grid = share_out(context, job.layout, items_of(p.by_dst), p.batch);
  with_variant<Walk::kWeights>(job,
                               [&](auto v) { launch(context, grid, traverse<Weights<decltype(v)>>, job); });
}

}  // namespace fastgat::cuda
