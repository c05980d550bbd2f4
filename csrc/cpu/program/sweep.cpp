#include "cpu/program/sweep.h"

#include <cstring>
#include <memory>
#include <utility>

#include "cpu/isa.h"

namespace fastgat::cpu::program {
namespace {

// A task has at least this much of `Sweep::cost`, which hides its hand-over.
constexpr int64_t kTaskCost = 1 << 18;
// Each task holds its own copy of the shared totals, so large totals limit the number of tasks.
constexpr int64_t kMaxTasks = 512, kMaxShareBytes = 4 << 20, kFewestShares = 8;
// With totals at both ends, nodes are cut into ranges (see `Blocks`). More ranges can keep more threads busy,
// but take more rounds and visit each node more often.
constexpr int64_t kMaxRanges = 32, kBlockEdges = 2048;

template <class S>
class Runner {
 public:
  Runner(const Sweep& sweep, const Call& call)
      : sweep_(sweep), call_(call), interpreter_(kernels().interpreter(call.is_double)) {
    for (size_t k = 0; k < sweep.code.size(); ++k) {
      const Instruction& is = sweep.code[k];
      if (is.is_total())
        totals_[is.place].push_back({k, &is, widths_[is.place]}), widths_[is.place] += is.width;
    }
  }

  void run() {
    constexpr unsigned kAll = ~0u, kSources = 1 << kSrc;
    if (sweep_.domain != kEdge) return over_nodes();
    if (!widths_[kSrc] || !widths_[kDst])
      return over_edges(widths_[kSrc] ? call_.by_src : call_.by_dst, kAll);
    const int64_t edges = call_.by_dst.slots();
    int64_t ranges = tasks_for(edges) < 4 ? 1 : 2;
    while (ranges > 1 && 2 * ranges <= std::min(kMaxRanges, tasks_for(edges)) &&
           4 * ranges * ranges * kBlockEdges <= edges) {
      ranges *= 2;
    }
    if (ranges == 1) {
      reset(kSrc, 0, call_.by_src.rows.count);
      return over_edges(call_.by_dst, kAll, 1);
    }
    Blocks blocks(call_.by_dst, call_.by_src, ranges);
    if (blocks.is_even) return over_blocks(blocks, ranges);
    over_edges(call_.by_dst, kAll & ~kSources);
    over_edges(call_.by_src, kSources);
  }

 private:
  struct Total {
    size_t position;  // in the code
    const Instruction* is;
    int64_t offset;  // among the totals of its place
  };

  // A thread's memory. It takes rows one by one, and runs them a span at a time.
  struct Worker {
    Worker(const Runner& runner)
        : runner(runner),
          registers(new Register[runner.sweep_.code.size()]),
          upcoming(new const char*[runner.sweep_.code.size() * runner.sweep_.tile]),
          aside(runner.sweep_.code.size()),
          shared(runner.widths_[kShared]),
          scratch(runner.scratch_bytes()),
          frame{&runner.sweep_,
                runner.call_.tensors.data(),
                runner.call_.seed,
                registers.get(),
                scratch.data(),
                upcoming.get(),
                aside.data(),
                kShared,
                -1,
                ~0u} {
      for (const Total& t : runner.totals_[kShared])
        aside[t.position] = reinterpret_cast<char*>(&shared[t.offset]);
    }

    void start(int64_t task) {
      share = runner.shares_.get() + task * shared.size();
      if (std::exchange(is_prepared, true)) return;
      // The lanes past a tile's end are computed too, and would be slow if they were subnormal.
      std::memset(frame.scratch, 0, runner.scratch_bytes());
      std::fill_n(span.index[kShared], Span::kMax, 0);
      runner.interpreter_.prepare(frame);
    }

    // Runs the span if it is full. Returns whether to go on.
    bool step() { return span.count < Span::kMax || (flush(), !is_interrupted()); }

    // Runs `total` rows, of which fill(first, count) puts some into the span.
    template <class F>
    void each_span(int64_t total, F fill) {
      for (int64_t first = 0, done = 0; first < total && !is_interrupted_at(done++, 4); first += Span::kMax) {
        fill(first, std::min(Span::kMax, total - first));
        flush();
      }
    }

    // Shared totals have a term for every edge, so they pass into float64 after each span.
    void flush() {
      runner.interpreter_.run(frame, span);
      span.count = 0;
      for (size_t i = 0; i < shared.size(); ++i) share[i] += std::exchange(shared[i], 0);
    }

    const Runner& runner;
    std::unique_ptr<Register[]> registers;
    std::unique_ptr<const char*[]> upcoming;
    std::vector<char*> aside;
    std::vector<S> shared;
    Buffer scratch;
    Frame frame;
    double* share = nullptr;
    bool is_prepared = false;
    Span span;
  };

  int64_t scratch_bytes() const { return (sweep_.scratch * sweep_.tile + kMaxLanes) * sizeof(S); }

  int64_t tasks_for(int64_t rows) const {
    const int64_t most =
        std::max(kFewestShares, kMaxShareBytes / int64_t(sizeof(double) * (widths_[kShared] + 1)));
    return std::clamp<int64_t>(double(rows) * sweep_.cost / kTaskCost, 1,
                               std::min({kMaxTasks, most, rows + 1}));
  }

  // Everything is allocated here, since a task must not throw.
  void begin(int64_t tasks) {
    const size_t threads = tasks > 1 ? call_.threads : 1;
    while (workers_.size() < threads) workers_.emplace_back(new Worker(*this));
    shares_.reset(new double[tasks * widths_[kShared]]());
  }

  void end(int64_t tasks) {
    std::vector<S> sums(widths_[kShared]);
    add_shares(shares_.get(), tasks, widths_[kShared], sums.data());
    for (const Total& t : totals_[kShared]) std::copy_n(&sums[t.offset], t.is->width, row_of(*t.is, 0));
  }

  S* row_of(const Instruction& is, int64_t node) const {
    const Tensor& tensor = call_.tensors[is.tensor];
    return reinterpret_cast<S*>(tensor.data + node * tensor.stride);
  }

  // A total starts at its instruction's number.
  static void reset(const Instruction& is, S* rows, int64_t count) {
    if (is.number == 0) return void(count && std::memset(rows, 0, count * is.width * sizeof(S)));
    std::fill_n(rows, count * is.width, S(is.number));
  }
  void reset(Place place, int64_t first, int64_t end) const {
    for (const Total& t : totals_[place]) reset(*t.is, row_of(*t.is, first), end - first);
  }

  void over_nodes() {
    const Place place = sweep_.domain;
    const End& by = place == kSrc ? call_.by_src : call_.by_dst;
    const int64_t count = place == kShared ? 1 : by.rows.count, tasks = tasks_for(count);
    begin(tasks);
    parallel_for(tasks, call_.threads, [&](int64_t task, int thread) {
      Worker& worker = *workers_[thread];
      worker.start(task);
      for (int64_t node = count * task / tasks, last = count * (task + 1) / tasks; node < last; ++node) {
        if (place == kShared ? by.slots() : by.degree(node)) {
          worker.span.index[place][worker.span.count++] = node;
          if (!worker.step()) return;
          continue;
        }
        for (const Instruction& is : sweep_.code) {
          if (is.op == Op::store) std::memset(row_of(is, node), 0, call_.tensors[is.tensor].stride);
        }
      }
      worker.flush();
    });
    end(tasks);
  }

  void over_edges(const End& by, unsigned written, int64_t most_tasks = kMaxTasks) {
    const int64_t tasks = std::min(most_tasks, tasks_for(by.slots())), width = widths_[by.place];
    std::vector<int64_t> hubs(tasks, -1);
    const Buffer partials(tasks * width * sizeof(S));
    begin(tasks);
    parallel_for(tasks, call_.threads, [&](int64_t task, int thread) {
      Worker& worker = *workers_[thread];
      const Piece piece(by, task, tasks);
      worker.start(task);
      worker.frame.written = written, worker.frame.hub_place = by.place,
      worker.frame.hub = hubs[task] = piece.hub;
      for (const Total& t : totals_[by.place]) {
        S* partial = partials.data<S>() + task * width + t.offset;
        reset(*t.is, partial, 1);
        worker.aside[t.position] = reinterpret_cast<char*>(partial);
      }
      reset(by.place, piece.first_row, piece.end_row);
      int64_t row = piece.first_row - (piece.hub >= 0);
      worker.each_span(piece.end - piece.begin, [&](int64_t first, int64_t count) {
        by.fill(worker.span, piece.begin + first, count, row);
      });
    });
    if (written >> kShared & 1) end(tasks);
    for (int64_t task = 0; task < tasks; ++task) {
      if (hubs[task] < 0) continue;
      for (const Total& t : totals_[by.place]) {
        S *to = row_of(*t.is, hubs[task]), *from = partials.data<S>() + task * width + t.offset;
        for (int64_t i = 0; i < t.is->width; ++i) {
          to[i] = t.is->op == Op::sum  ? to[i] + from[i]
                  : from[i] != from[i] ? from[i]
                                       : std::max(to[i], from[i]);
        }
      }
    }
  }

  void over_blocks(Blocks& blocks, int64_t ranges) {
    blocks.sort(call_.threads);
    begin(ranges);
    for (int64_t round = 0; round < ranges; ++round) {
      parallel_for(ranges, call_.threads, [&](int64_t k, int thread) {
        Worker& worker = *workers_[thread];

        worker.start(k);
        if (round == 0) {
          for (const Place place : {kDst, kSrc}) reset(place, blocks.cut(place, k), blocks.cut(place, k + 1));
        }
        const int64_t j = (k + round) % ranges;
        worker.each_span(blocks.size(k, j),
                         [&](int64_t first, int64_t count) { blocks.fill(worker.span, k, j, first, count); });
      });
    }
    end(ranges);
  }

  const Sweep& sweep_;
  const Call& call_;
  Interpreter interpreter_;
  std::vector<Total> totals_[3];
  int64_t widths_[3] = {};  // of the totals of each place together
  std::vector<std::unique_ptr<Worker>> workers_;
  std::unique_ptr<double[]> shares_;  // each task's part of the shared totals
};

}  // namespace

void run(const Sweep& sweep, const Call& call) {
  call.is_double ? Runner<double>(sweep, call).run() : Runner<float>(sweep, call).run();
}

}  // namespace fastgat::cpu::program
