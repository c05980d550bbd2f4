// The memory that kernels work in.
#pragma once

#include <cstdint>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fastgat::cpu {

// For memory that is about to be filled. The first touch of a fresh 4 kB page costs more than a kernel's
// work on it, and a huge page is touched once for 2 MB.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory that starts on a cache line. Python sees a failure as MemoryError.
class Buffer {
 public:
  explicit Buffer(int64_t bytes) : data_(bytes ? ::operator new(bytes + kLine) : nullptr) {
    prefer_huge_pages(data_, bytes);
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_); }
  template <class T = char>
  T* data() const {
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(data_) + kLine - 1) / kLine * kLine);
  }

 private:
  static constexpr uintptr_t kLine = 128;
  void* data_;
};

}  // namespace fastgat::cpu
