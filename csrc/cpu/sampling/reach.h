// Wider neighbourhoods, whose size is known only once they are found.
#pragma once

#include <vector>

#include "cpu/sampling/walks.h"

namespace fastgat::cpu::sampling {

struct Search {
  const int32_t* targets;
  int64_t count;
  int64_t per_target;  // the most sources that a target keeps
  int64_t limit;       // the search stops once it has found more edges than this
  int32_t* sizes;      // out: each target's number of sources
  bool only_sizes;
};

// The sources of consecutive targets, with a value for each.
template <class Value>
struct Piece {
  std::vector<int32_t> source;
  std::vector<Value> value;
};

template <class Value>
struct Found {
  int64_t total;  // above the limit if the search stopped
  std::vector<Piece<Value>> pieces;
};

// The other nodes within `hops` steps, nearest first, with their distances.
Found<int64_t> k_hop(const Table& table, const Search& search, int64_t hops, int threads);

// The other nodes that `walks` walks visit, most visited first, with their shares of those visits.
Found<double> walk_diffusion(const Table& table, const Search& search, const WalkRule& rule, int64_t walks,
                             int threads);

}  // namespace fastgat::cpu::sampling
