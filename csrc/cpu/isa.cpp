#include "cpu/isa.h"

#include <atomic>
#include <stdexcept>

namespace fastgat::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

struct Build {
  const char* name;
  const Kernels* kernels;
};

std::vector<Build> usable_builds() {
  std::vector<Build> builds;
#if defined(FASTGAT_HAS_AVX512) || defined(FASTGAT_HAS_AVX2)
  __builtin_cpu_init();
#endif
#ifdef FASTGAT_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    builds.push_back({"avx512", &avx512::kKernels});
  }
#endif
#ifdef FASTGAT_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    builds.push_back({"avx2", &avx2::kKernels});
#endif
#ifdef FASTGAT_HAS_BASELINE
  builds.push_back({"baseline", &baseline::kKernels});
#endif
  return builds;
}

// Streaming stores speed a call up on AMD's Zen 4, but cost up to 18% on Intel's Skylake.
bool gains_from_streaming() {
#if defined(FASTGAT_HAS_AVX512) || defined(FASTGAT_HAS_AVX2)
  __builtin_cpu_init();
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

std::atomic<bool> streams = gains_from_streaming();
const std::vector<Build> builds = usable_builds();
std::atomic<const Build*> selected = builds.data();

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : builds) names.push_back(build.name);
  return names;
}

std::string instruction_set() { return selected.load()->name; }

void select_instruction_set(const std::string& name) {
  for (const Build& build : builds) {
    if (name == build.name) return selected.store(&build);
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

const Kernels& kernels() { return *selected.load()->kernels; }

bool may_stream() { return streams; }

bool allow_streaming(bool allowed) { return streams.exchange(allowed); }

}  // namespace fastgat::cpu
