// Random numbers. Each row or walk has its own stream, so results do not depend on the threads.
#pragma once

#include <cstdint>

namespace fastgat::cpu::sampling {

// A uniform integer below some count, and a uniform 32-bit coin from the bits that it left unused.
struct Pick {
  int32_t index;
  uint32_t coin;
};

// SplitMix64 (Steele, Lea and Flood 2014), started at a hash of the seed and the stream's number.
class Random {
 public:
  Random() = default;
  Random(uint64_t seed, uint64_t stream) : state_(mix(mix(seed) + stream * kStep)) {}

  // In the open interval (0, 1).
  double uniform() { return (double(int64_t(bits() >> 12)) + 0.5) * 0x1p-52; }

  // Scaling 64 bits leaves a relative bias below 2^-33, so no draw needs repeating.
  Pick pick(int32_t count) {
    const auto scaled = static_cast<unsigned __int128>(bits()) * uint32_t(count);
    return {int32_t(scaled >> 64), uint32_t(scaled >> 32)};
  }

 private:
  static constexpr uint64_t kStep = 0x9E3779B97F4A7C15;

  static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }
  uint64_t bits() { return mix(state_ += kStep); }

  uint64_t state_ = 0;
};

}  // namespace fastgat::cpu::sampling
