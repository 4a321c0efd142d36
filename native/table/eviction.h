// The order in which records leave a table. It is worked out from their counters, and never saved.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "table/records.h"

namespace martlet {

class Table;

enum Policy : int32_t { kLru, kLfu };

// Records wait in buckets by rank: the step last seen or, for LFU, the count and then that step.
// Ranks only rise, so a sighting costs nothing here: a record is moved on when its bucket comes up.
// Ties break by key, so the victims do not depend on where records lie, or on a reload.
class EvictionQueue {
 public:
  explicit EvictionQueue(Policy policy) : policy_(policy) {}

  size_t bytes() const { return entries_ * sizeof(Entry); }
  void add(const Table& table, uint32_t number);  // a new record, once its counters are set
  void forget();                                  // after ranks were set from outside

  // Removes up to `most` records of rank below `end`, lowest first, but none of the current step.
  size_t evict(Table& table, size_t most, uint64_t end);
  // Drops some entries whose records have left by another way, if there are many.
  void sweep(const Table& table, size_t effort);

 private:
#pragma pack(push, 4)
  struct Entry {
    int64_t key;
    uint32_t number;
  };
#pragma pack(pop)
  struct Bucket {
    std::vector<Entry> entries;
    bool sorted = true;  // with the lowest key last

    void put_lowest_last(size_t count);
  };

  uint64_t rank(const Counters& counters) const {
    return (policy_ == kLfu ? uint64_t(counters.count) << 32 : 0) | counters.seen;
  }
  void push(uint64_t rank, Entry entry);
  void build(const Table& table);
  size_t drain(Table& table, size_t most, uint64_t end);

  Policy policy_;
  bool built_ = false;
  std::map<uint64_t, Bucket> buckets_;
  std::map<uint64_t, Bucket>::iterator latest_ = buckets_.end();
  size_t entries_ = 0;
  uint64_t swept_ = 0;
};

}  // namespace martlet
