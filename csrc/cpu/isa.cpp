#include "cpu/isa.h"

#include <atomic>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif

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

struct Processor {
  bool has_avx2 = false, has_avx512 = false, has_amx = false, is_amd = false;
};

// By cpuid, since __builtin_cpu_supports needs a library that Clang does not link on Windows.
Processor ask_processor() {
  Processor found;
#ifdef __x86_64__
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d;
  if (!__get_cpuid(0, &a, &b, &c, &d)) return found;
  found.is_amd = b == signature_AMD_ebx;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return found;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return found;
  constexpr unsigned kAmxTile = 1 << 24;
  found.has_amx = has(d, kAmxTile);
  // The operating system must also save the wide registers when it switches threads.
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xE6;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  found.has_avx2 = has(saved, kAvxRegisters) && has(b, bit_AVX2);
  found.has_avx512 = has(saved, kAvx512Registers) &&
                     has(b, bit_AVX2 | bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ);
#endif
  return found;
}

const Processor processor = ask_processor();

std::vector<Build> usable_builds() {
  std::vector<Build> builds;
#ifdef FASTGAT_HAS_AVX512
  if (processor.has_avx512) builds.push_back({"avx512", &avx512::kKernels});
#endif
#ifdef FASTGAT_HAS_AVX2
  if (processor.has_avx2) builds.push_back({"avx2", &avx2::kKernels});
#endif
#ifdef FASTGAT_HAS_BASELINE
  builds.push_back({"baseline", &baseline::kKernels});
#endif
  return builds;
}

// Streaming stores speed a call up on AMD's Zen 4 and on Sapphire Rapids, the first of Intel's processors
// with AMX. On its Skylake they cost up to 18%.
std::atomic<bool> streams = processor.is_amd || processor.has_amx;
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

bool is_amd() { return processor.is_amd; }

bool may_stream() { return streams; }

bool allow_streaming(bool allowed) { return streams.exchange(allowed); }

}  // namespace fastgat::cpu
