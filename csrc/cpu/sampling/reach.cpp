#include "cpu/sampling/reach.h"

#include "cpu/sampling/tasks.h"

namespace fastgat::cpu::sampling {
namespace {

// A task has few targets, since one of them may reach the whole graph.
constexpr int64_t kTargetsPerTask = 32;

// `find(target, scratch, piece)` appends one target's sources and their values.
template <class Value, class Scratch, class Find>
Found<Value> collect(const Search& search, int threads, Find find) {
  struct Own {
    Scratch scratch;
    Piece<Value> piece;
  };
  std::vector<Piece<Value>> pieces((search.count + kTargetsPerTask - 1) / kTargetsPerTask);
  std::atomic<int64_t> total = 0;
  parallel_with<Own>(search.count, kTargetsPerTask, threads, [&](int64_t begin, int64_t end, Own& own) {
    Piece<Value>& piece = own.piece;
    piece.source.clear();
    piece.value.clear();
    for (int64_t i = begin; i < end && total + int64_t(piece.source.size()) <= search.limit; ++i) {
      if (is_interrupted_at(i, 4)) return;
      const size_t before = piece.source.size();
      find(search.targets[i], own.scratch, piece);
      search.sizes[i] = int32_t(piece.source.size() - before);
    }
    total += piece.source.size();
    if (!search.only_sizes) pieces[begin / kTargetsPerTask] = piece;  // a copy has no spare capacity
  });
  return {total, std::move(pieces)};
}

struct Visits {
  std::vector<int64_t> count;  // for each node; all zero between targets
  std::vector<int32_t> nodes;  // in the order of their first visits
  std::vector<std::pair<int64_t, int32_t>> ranking;
};

}  // namespace

Found<int64_t> k_hop(const Table& table, const Search& search, int64_t hops, int threads) {
  using Flags = std::vector<uint8_t>;  // all zero between targets
  return collect<int64_t, Flags>(search, threads, [&](int32_t target, Flags& flags, Piece<int64_t>& piece) {
    flags.resize(table.rows);
    uint8_t* seen = flags.data();
    std::vector<int32_t>& queue = piece.source;  // breadth first: the result is its own queue
    const size_t first = queue.size(), full = first + search.per_target;
    const auto expand = [&](int32_t node) {
      const int32_t* end = table.neighbor + table.ptr[node + 1];
      for (const int32_t* source = table.neighbor + table.ptr[node]; source < end; ++source) {
        if (seen[*source]) continue;
        if (queue.size() == full) return;
        seen[*source] = true;
        queue.push_back(*source);
      }
    };
    seen[target] = true;
    expand(target);
    piece.value.resize(queue.size(), 1);
    size_t next = first;
    for (int64_t hop = 2; hop <= hops && next < queue.size() && queue.size() < full; ++hop) {
      for (const size_t end = queue.size(); next < end && queue.size() < full; ++next) expand(queue[next]);
      piece.value.resize(queue.size(), hop);
    }
    seen[target] = false;
    for (size_t i = first; i < queue.size(); ++i) seen[queue[i]] = false;
  });
}

Found<double> walk_diffusion(const Table& table, const Search& search, const WalkRule& rule, int64_t walks,
                             int threads) {
  return collect<double, Visits>(search, threads, [&](int32_t target, Visits& visits, Piece<double>& piece) {
    visits.count.resize(table.rows);
    visits.nodes.clear();
    int64_t total = 0;
    const auto visit = [&](int64_t, int64_t, int32_t node) {
      if (node == target) return;
      if (visits.count[node]++ == 0) visits.nodes.push_back(node);
      ++total;
    };
    run_walks(
        table, rule, target * walks, (target + int64_t(1)) * walks, [=](int64_t) { return target; }, visit,
        [](int64_t, int64_t) {});

    // Ties go to the node visited first, where going by id would favour the same nodes everywhere.
    auto& ranking = visits.ranking;
    ranking.clear();
    for (const int32_t node : visits.nodes) {
      ranking.emplace_back(-visits.count[node], int32_t(ranking.size()));
      visits.count[node] = 0;
    }
    const auto kept = ranking.begin() + std::min<int64_t>(search.per_target, ranking.size());
    std::nth_element(ranking.begin(), kept, ranking.end());
    std::sort(ranking.begin(), kept);
    for (auto entry = ranking.begin(); entry < kept; ++entry) {
      piece.source.push_back(visits.nodes[entry->second]);
      piece.value.push_back(double(-entry->first) / total);
    }
  });
}

}  // namespace fastgat::cpu::sampling
