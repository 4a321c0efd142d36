// A dynamic embedding table: a sharded index over records that never move.
#pragma once

#include <array>
#include <memory>
#include <shared_mutex>
#include <vector>

#include "table/eviction.h"
#include "table/gradients.h"
#include "table/index.h"
#include "table/initializer.h"
#include "table/records.h"
#include "table/removals.h"
#include "table/rule.h"
#include "table/values.h"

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
  int64_t inserted, evicted;  // keys, in all
  int64_t min_count, max_waiting, max_size, ttl_steps;  // 0 is no limit; sizes are of all workers together
  int32_t policy, value_type;
  int32_t worker, workers;  // it holds the keys that owner_of() gives to this worker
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
  int slot_width() const { return slot_floats(settings_.algorithm, dim()); }
  size_t stride() const { return records_.stride(); }
  bool is_half() const { return value_type_ != kFloat32; }
  bool has_limits() const { return waiting || settings_.max_size || settings_.ttl_steps; }
  bool owns(uint64_t bits) const { return settings_.workers <= 1 || owner_of(bits, settings_.workers) == settings_.worker; }
  size_t size() const { return end_ - kFirstKeyRecord - free_.size(); }
  size_t bytes() const;
  uint32_t end() const { return end_; }
  Record* record(uint32_t number) const { return records_[number]; }
  std::string_view text(Record* record) const { return {text_of(record).data, text_of(record).size}; }
  void check(const Keys& keys) const;

  // Writes the record numbers of keys [first, first + count), or kAbsent, and prefetches them.
  inline void find(const Keys& keys, size_t first, size_t count, uint32_t* numbers) const;
  inline void initial_row(const Keys& keys, size_t i, float* row) const;
  [[gnu::always_inline]] void prefetch(uint32_t number) const {
    __builtin_prefetch(record(number), 1);
    __builtin_prefetch(&record(number)->counters.changed, 1);
  }
  [[gnu::always_inline]] void prefetch(uint32_t number, uint64_t bits) const {
    prefetch(number);
    index_[shard_of(mix(bits))].prefetch(mix(bits));
  }

  // `spare` has room for a row, and is used if rows are stored in 16 bits.
  inline const float* row(Record* record, float* spare) const;
  inline void set_row(Record* record, const float* row) const;
  inline void train(Record* record, const Step& step, float* gradient, float* spare) const;
  float* slots(Record* record) const { return record->row() + row_floats_; }

  // A change goes claim, reserve, allocate, create. Only the first two can fail, and they leave
  // the contents as they were. Claims and creations of different shards may run in parallel.
  void begin_change() { ++settings_.clock; }
  struct Claim {
    std::vector<uint32_t> numbers;             // from find(), for distinct keys
    std::vector<uint32_t> fresh;               // positions of the keys that have no record
    std::vector<std::unique_ptr<char[]>> text;  // their strings
    std::vector<float> spare;                  // room for a row
    std::array<size_t, kShards> per_shard{};
  };
  void claim(const Keys& keys, Claim& claim) const;
  void reserve(const std::vector<Claim*>& claims);
  void allocate(const Keys& keys, Claim& claim) noexcept;
  void create(const Keys& keys, Claim& claim, bool fill) noexcept;  // fill: draw rows and start slots

  void enqueue(const Claim& claim);  // lines the new records up for eviction, once they are counted
  void evict(size_t step_keys);      // down to the limits, sparing the records of the latest change

  void remove(const Keys& keys);
  void erase(uint32_t number);
  void forget_order() { by_recency_.forget(), by_count_.forget(); }
  void follow(const Settings& other) { settings_.step = other.step, settings_.clock = other.clock; }
  void adopt(const Settings& saved);  // takes the optimizer and counters of a later state of this table
  void start_delta();
  const Removals& removals() const { return removals_; }
  void use_algorithm(int32_t algorithm, float initial_accumulator);
  void count_step() { ++settings_.step, ++settings_.slot_step; }

  mutable std::shared_mutex mutex;
  std::vector<Snapshot*> snapshots;  // open ones, which must see each record before it changes
  Gradients pending;                 // accumulated over steps, and part of the saved state
  std::shared_ptr<Table> waiting;    // with min_count: the counts of keys that have no row yet
  Gradients scratch;
  std::array<Gradients, kTickets> staged;  // computed in a backward pass, and not yet applied
  int next_ticket = 0;

 private:
  static size_t stride(const Settings& settings);
  Text& text_of(Record* record) const {
    return *reinterpret_cast<Text*>(slots(record) + slot_width());
  }
  bool holds(uint32_t number, const Keys& keys, size_t i) const {
    Record* candidate = record(number);
    return candidate->bits == keys.bits[i] && (!keys.text || same_text(text(candidate), keys.text[i]));
  }
  void reset_slots(Record* record) const;
  void preserve(uint32_t number);

  Settings settings_;
  const int dim_ = settings_.dim, value_type_ = settings_.value_type;
  const int row_floats_ = is_half() ? (dim_ + 1) / 2 : dim_;
  std::array<Index, kShards> index_;
  Records records_;
  uint32_t end_ = kFirstKeyRecord;
  std::vector<uint32_t> free_;
  size_t text_bytes_ = 0;
  EvictionQueue by_recency_{kLru}, by_count_{kLfu};
  Removals removals_;
};

inline void Table::find(const Keys& keys, size_t first, size_t count, uint32_t* numbers) const {
  // Three passes over a block, so that its cache misses overlap instead of queueing.
  constexpr size_t kBlock = 256;
  const size_t row_end = sizeof(Record) + row_floats_ * sizeof(float) - 1;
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
      if (keys.text) __builtin_prefetch(&text_of(record(numbers[k])));
    }
    if (keys.text)
      for (size_t k = 0; k < size; ++k) __builtin_prefetch(text_of(record(numbers[k])).data);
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
  for (int first = 0; is_half() && first < dim(); first += 64) {  // as it will be stored
    Half stored[64];
    round_nearest(value_type_, row + first, stored, std::min(64, dim() - first));
    widen(value_type_, stored, row + first, std::min(64, dim() - first));
  }
}

inline const float* Table::row(Record* record, float* spare) const {
  if (!is_half()) return record->row();
  widen(value_type_, reinterpret_cast<const Half*>(record->row()), spare, dim());
  return spare;
}

inline void Table::set_row(Record* record, const float* row) const {
  float* stored = record->row();
  if (is_half()) return round_nearest(value_type_, row, reinterpret_cast<Half*>(stored), dim());
  each(dim(), [=](int i) { stored[i] = row[i]; });
}

inline void Table::train(Record* record, const Step& step, float* gradient, float* spare) const {
  step.apply(const_cast<float*>(row(record, spare)), slots(record), gradient, dim());
  if (!is_half()) return;
  const uint64_t seed = mix(settings_.seed + settings_.step) ^ record->bits;
  round_randomly(value_type_, spare, reinterpret_cast<Half*>(record->row()), dim(), seed);
}

}  // namespace martlet
