#include "cpu/products.h"

#include "cpu/buffer.h"
#include "cpu/isa.h"
#include "cpu/threads.h"

namespace fastgat::cpu {
namespace {

// A task copies each panel of b once, which costs as much as a few rows do. Its rows of a stay in a cache.
constexpr int64_t kTaskRows = 192;
// Products with few rows are cut by columns too, into multiples of any build's panel.
constexpr int64_t kTaskColumns = 32, kTasksPerThread = 4;
// A long inner axis, as in a weight's gradient, is cut into pieces whose shares are then added in order.
constexpr int64_t kPieceInner = 512, kMaxPieces = 32, kMaxShareNumbers = 1 << 20;
// With fewer multiplications, waking other threads costs more than it saves.
constexpr int64_t kParallelWork = 1 << 20;

// How one product is cut into tasks.
struct Cuts {
  int64_t rows, columns;  // of a task
  int64_t row_tasks, column_tasks, pieces;
  int64_t size, first_share, end_task;
};

template <class S>
int64_t count_pieces(const Product<S>& p, int64_t size) {
  const int64_t rows = p.terms[0].rows, inner = p.terms[0].inner;
  const bool is_contiguous =
      p.result.row_stride == p.columns && (p.heads == 1 || p.result.head_stride == rows * p.columns);
  if (!is_contiguous || inner <= rows || !size) return 1;
  return std::max<int64_t>(std::min({inner / kPieceInner, kMaxPieces, kMaxShareNumbers / size}), 1);
}

template <class S>
void run_task(const Kernels& build, const Product<S>& p, const Cuts& cuts, int64_t task, S* shares) {
  const int64_t column = task % cuts.column_tasks * cuts.columns;
  const int64_t row = task / cuts.column_tasks % cuts.row_tasks * cuts.rows;
  const int64_t piece = task / cuts.column_tasks / cuts.row_tasks;
  Matrix<S> result = p.result;
  if (piece) result.data = shares + cuts.first_share + (piece - 1) * cuts.size;
  for (int i = 0; i < p.count; ++i) {
    const auto& [a, b, rows, inner] = p.terms[i];
    const int64_t first = inner * piece / cuts.pieces, end = inner * (piece + 1) / cuts.pieces;
    const Products part{a.from(0, first),
                        b.from(first, column),
                        result.from(0, column),
                        p.heads,
                        end - first,
                        std::min(cuts.columns, p.columns - column),
                        sizeof(S) == 8,
                        i > 0 || (p.adds && !piece),
                        p.bias && !i && !piece ? p.bias + column : nullptr};
    build.multiply(part, 0, row, std::min(row + cuts.rows, rows));
  }
}

}  // namespace

template <class S>
void multiply_all(const std::vector<Product<S>>& products, int threads) {
  int64_t work = 0, whole_tasks = 0, tasks = 0, share_numbers = 0;
  std::vector<Cuts> all_cuts(products.size());
  for (size_t i = 0; i < products.size(); ++i) {
    const Product<S>& p = products[i];
    Cuts& cuts = all_cuts[i];
    const int64_t rows = p.terms[0].rows;
    cuts.size = p.heads * rows * p.columns, cuts.pieces = count_pieces(p, cuts.size);
    cuts.row_tasks = divide_up(rows, kTaskRows), cuts.rows = rows ? divide_up(rows, cuts.row_tasks) : 0;
    cuts.first_share = share_numbers, share_numbers += (cuts.pieces - 1) * cuts.size;
    whole_tasks += cuts.row_tasks * cuts.pieces;
    for (int t = 0; t < p.count; ++t) work += cuts.size * p.terms[t].inner;
  }
  if (!whole_tasks) return;
  if (work < kParallelWork) threads = 1;
  const int64_t parts = threads > 1 ? divide_up(kTasksPerThread * threads, whole_tasks) : 1;
  for (size_t i = 0; i < products.size(); ++i) {
    Cuts& cuts = all_cuts[i];
    cuts.columns = round_up(std::max<int64_t>(divide_up(products[i].columns, parts), 1), kTaskColumns);
    cuts.column_tasks = divide_up(products[i].columns, cuts.columns);
    cuts.end_task = tasks += cuts.row_tasks * cuts.column_tasks * cuts.pieces;
  }

  const Kernels& build = kernels();
  const Buffer shares(share_numbers * sizeof(S));
  parallel_for(tasks, threads, [&](int64_t task, int) {
    size_t i = 0;
    while (task >= all_cuts[i].end_task) ++i;
    run_task(build, products[i], all_cuts[i], task - (i ? all_cuts[i - 1].end_task : 0), shares.data<S>());
  });
  S one = 1;
  for (size_t i = 0; i < products.size(); ++i) {
    const Cuts& cuts = all_cuts[i];
    parallel_ranges(cuts.pieces > 1 ? cuts.size : 0, 1 << 13, threads, [&](int64_t begin, int64_t end) {
      const Matrix<S> from{shares.data<S>() + cuts.first_share + begin, cuts.size};
      build.scale_rows({Matrix<S>{&one}, from, Matrix<S>{products[i].result.data + begin}, cuts.pieces - 1,
                        end - begin, sizeof(S) == 8, true});
    });
  }
}

template void multiply_all(const std::vector<Product<float>>&, int);
template void multiply_all(const std::vector<Product<double>>&, int);

}  // namespace fastgat::cpu
