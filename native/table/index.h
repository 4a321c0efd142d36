// One shard of a table's index: linear probing from a key's hash to its record's number.
#pragma once

#include <cstdint>

#include "runtime/memory.h"

namespace martlet {

// A slot is the low half of the hash above the record's number, so growing never reads a record.
// No key has record 0, so a zero slot is empty and no key value is reserved.
class Index {
 public:
  Index() : memory_(8 * sizeof(uint64_t)), mask_(7) {}

  size_t size() const { return size_; }
  size_t bytes() const { return memory_.bytes(); }
  // Left to itself, GCC drops calls to a function that only prefetches.
  [[gnu::always_inline]] void prefetch(uint64_t hash) const { __builtin_prefetch(slots() + (hash & mask_)); }

  // The first record with this hash that `matches`, or 0.
  template <class Matches>
  uint32_t find(uint64_t hash, Matches matches) const {
    for (size_t at = hash & mask_;; at = (at + 1) & mask_) {
      const uint64_t slot = slots()[at];
      if (slot >> 32 == uint32_t(hash) && slot && matches(uint32_t(slot))) return uint32_t(slot);
      if (!slot) return 0;
    }
  }

  // Makes room, so that the next `more` insertions cannot fail.
  void reserve(size_t more) {
    size_t capacity = mask_ + 1;
    // A small index stays sparser: in the cache, a second probe costs more than the memory.
    while ((size_ + more) * 8 > capacity * (capacity < (1 << 13) ? 2 : 5)) capacity *= 2;
    if (capacity == mask_ + 1) return;
    Memory old = std::exchange(memory_, Memory(capacity * sizeof(uint64_t)));
    const size_t old_capacity = std::exchange(mask_, capacity - 1) + 1;
    for (size_t at = 0; at < old_capacity; ++at)
      if (const uint64_t slot = old.as<uint64_t>()[at]) place(slot);
  }

  void insert(uint64_t hash, uint32_t record) {
    place(hash << 32 | record);
    ++size_;
  }

  // Closes the gap by moving later slots back, so that removals leave no tombstones.
  void erase(uint64_t hash, uint32_t record) {
    size_t gap = hash & mask_;
    while (uint32_t(slots()[gap]) != record) gap = (gap + 1) & mask_;
    for (size_t at = (gap + 1) & mask_; slots()[at]; at = (at + 1) & mask_) {
      const size_t distance_from_home = (at - (slots()[at] >> 32)) & mask_;
      if (distance_from_home >= ((at - gap) & mask_)) slots()[std::exchange(gap, at)] = slots()[at];
    }
    slots()[gap] = 0;
    --size_;
  }

 private:
  uint64_t* slots() const { return memory_.as<uint64_t>(); }
  void place(uint64_t slot) {
    size_t at = (slot >> 32) & mask_;
    while (slots()[at]) at = (at + 1) & mask_;
    slots()[at] = slot;
  }

  Memory memory_;
  size_t mask_, size_ = 0;
};

}  // namespace martlet
