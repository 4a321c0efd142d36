// Zeroed memory that costs nothing until it is touched.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <new>
#include <utility>

namespace martlet {

class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t bytes) : bytes_(bytes) {
    if (!mapped()) {
      data_ = std::calloc(bytes, 1);
      if (!data_) throw std::bad_alloc();
      return;
    }
    // Random access to small pages misses the TLB each time, and huge ones must be aligned.
    const size_t size = mapped_bytes();
    void* wider = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (wider == MAP_FAILED) throw std::bad_alloc();
    const size_t lead = -reinterpret_cast<size_t>(wider) % kHugePage;
    data_ = static_cast<char*>(wider) + lead;
    if (lead) munmap(wider, lead);
    munmap(as<char>() + size, kHugePage - lead);
    madvise(data_, size, MADV_HUGEPAGE);
  }
  Memory(Memory&& other) noexcept { *this = std::move(other); }
  Memory& operator=(Memory&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Memory() {
    if (mapped())
      munmap(data_, mapped_bytes());
    else
      std::free(data_);
  }

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }
  size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t kHugePage = 2 << 20;

  bool mapped() const { return bytes_ >= kHugePage / 2; }
  size_t mapped_bytes() const { return (bytes_ + kHugePage - 1) / kHugePage * kHugePage; }

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace martlet
