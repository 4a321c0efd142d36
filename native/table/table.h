// A dynamic embedding table: a sharded index over records that never move.
#pragma once

#include <array>
#include <memory>
#include <shared_mutex>
#include <vector>

#include "table/gradients.h"
#include "table/index.h"
#include "table/initializer.h"
#include "table/records.h"
#include "table/rule.h"

namespace martlet {

class Snapshot;

// All that a table is, apart from its records. embeddings/native.py mirrors it.
struct Settings {
  int32_t dim, has_text, algorithm;
  float initial_accumulator;
  Initializer initializer;
  uint32_t clock;  // ticks at each change, and stamps the records that it touched
  uint64_t seed;
  int64_t step, slot_step;  // updates in all, and since the slots were made
};

constexpr int kMostDim = 1 << 16;
constexpr int kTickets = 256;
constexpr uint32_t kAbsent = UINT32_MAX;

// Methods take no lock: callers hold `mutex`, shared for const methods.
class Table {
 public:
  explicit Table(const Settings& settings);
  ~Table();

  const Settings& settings() const { return settings_; }
  int dim() const { return dim_; }  // It never changes, so it needs no lock.
  int slot_width() const { return dim() * slot_count(settings_.algorithm); }
  size_t size() const { return end_ - kFirstKeyRecord - free_.size(); }
  size_t bytes() const;
  uint32_t end() const { return end_; }
  Record* record(uint32_t number) const { return records_[number]; }
  std::string_view text(Record* record) const { return {text_of(record).data, text_of(record).size}; }
  void check(const Keys& keys) const;

  // Writes the record numbers of keys [first, first + count), or kAbsent, and prefetches them.
  inline void find(const Keys& keys, size_t first, size_t count, uint32_t* numbers) const;
  inline void initial_row(const Keys& keys, size_t i, float* row) const;

  // A change goes claim, reserve, allocate, create. Only the first two can fail, and they leave
  // the contents as they were. Claims and creations of different shards may run in parallel.
  void begin_change() { ++settings_.clock; }
  struct Claim {
    std::vector<uint32_t> numbers;             // from find(), for distinct keys
    std::vector<uint32_t> fresh;               // positions of the keys that have no record
    std::vector<std::unique_ptr<char[]>> text;  // their strings
    std::array<size_t, kShards> per_shard{};
  };
  void claim(const Keys& keys, Claim& claim) const;
  void reserve(const std::vector<Claim*>& claims);
  void allocate(const Keys& keys, Claim& claim) noexcept;
  void create(const Keys& keys, Claim& claim, bool fill) noexcept;  // fill: draw rows and start slots

  void remove(const Keys& keys);
  void use_algorithm(int32_t algorithm, float initial_accumulator);
  void count_step() { ++settings_.step, ++settings_.slot_step; }

  mutable std::shared_mutex mutex;
  std::vector<Snapshot*> snapshots;  // open ones, which must see each record before it changes
  Gradients pending;                 // accumulated over steps, and part of the saved state
  Gradients scratch;
  std::array<Gradients, kTickets> staged;  // computed in a backward pass, and not yet applied
  int next_ticket = 0;

 private:
  static size_t stride(const Settings& settings);
  Text& text_of(Record* record) const {
    return *reinterpret_cast<Text*>(record->row() + dim() + slot_width());
  }
  bool holds(uint32_t number, const Keys& keys, size_t i) const {
    Record* candidate = record(number);
    return candidate->bits == keys.bits[i] && (!keys.text || text(candidate) == keys.text[i]);
  }
  void reset_slots(Record* record) const;
  void preserve(uint32_t number);

  Settings settings_;
  const int dim_ = settings_.dim;
  std::array<Index, kShards> index_;
  Records records_;
  uint32_t end_ = kFirstKeyRecord;
  std::vector<uint32_t> free_;
  size_t text_bytes_ = 0;
};

inline void Table::find(const Keys& keys, size_t first, size_t count, uint32_t* numbers) const {
  // Three passes over a block, so that its cache misses overlap instead of queueing.
  constexpr size_t kBlock = 256;
  const size_t row_end = sizeof(Record) + dim() * sizeof(float) - 1;
  for (size_t done = 0; done < count; done += kBlock, first += kBlock, numbers += kBlock) {
    const size_t size = std::min(kBlock, count - done);
    uint64_t hashes[kBlock];
    for (size_t k = 0; k < size; ++k) hashes[k] = mix(keys.bits[first + k]);
    for (size_t k = 0; k < size; ++k) index_[shard_of(hashes[k])].prefetch(hashes[k]);
    for (size_t k = 0; k < size; ++k) {
      numbers[k] = index_[shard_of(hashes[k])].find(hashes[k], [](uint32_t) { return true; });
      const char* start = reinterpret_cast<const char*>(record(numbers[k]));
      __builtin_prefetch(start);
      __builtin_prefetch(start + row_end);
    }
    for (size_t k = 0; k < size; ++k) {
      const size_t i = first + k;
      if (const Mark mark = keys.mark(i); mark != kKey) {
        const bool has_missing_row = mark == kMissing && record(kMissingRecord)->live();
        numbers[k] = mark == kDefault ? kDefaultRecord : has_missing_row ? kMissingRecord : kAbsent;
        continue;
      }
      if (numbers[k] && !holds(numbers[k], keys, i))
        numbers[k] = index_[shard_of(hashes[k])].find(hashes[k], [&](uint32_t n) { return holds(n, keys, i); });
      if (!numbers[k]) numbers[k] = kAbsent;
    }
  }
}

inline void Table::initial_row(const Keys& keys, size_t i, float* row) const {
  const bool missing = keys.mark(i) == kMissing;
  settings_.initializer.draw(missing ? ~settings_.seed : settings_.seed, missing ? 0 : keys.bits[i], row, dim());
}

}  // namespace martlet
