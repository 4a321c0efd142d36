// A dynamic embedding table: a sharded index over records that never move.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "table/eviction.h"
#include "table/gradients.h"
#include "table/index.h"
#include "table/initializer.h"
#include "table/mutex.h"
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
  std::string_view text(Record* record) const { return text_of(record).view(); }
  void check(const Keys& keys) const;

  // Calls visit(i, number, record) for keys [first, first + count), with kAbsent and null for new ones.
  template <class Visit>
  inline void visit(Keys keys, size_t first, size_t count, Visit visit) const;
  // Writes their record numbers.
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
    std::vector<std::unique_ptr<char[]>> text;  // their strings, where these are long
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
  void count_evictions(size_t keys) { settings_.evicted += keys; }
  void count_step() { ++settings_.step, ++settings_.slot_step; }

  mutable TableMutex mutex;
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
  uint32_t find_rare(Keys keys, size_t i) const;  // a marked position, or a key whose hash another shares
  bool holds(Record* candidate, const Keys& keys, size_t i) const {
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

template <class Visit>
inline void Table::visit(const Keys keys, size_t first, size_t count, Visit visit) const {
  // A pipeline: while one key is visited, later ones' text, records and index slots are on their way.
  constexpr size_t kLead = 32, kRing = 4 * kLead;
  const size_t row_end = sizeof(Record) + row_floats_ * sizeof(float) - 1;
  uint64_t hashes[kRing];
  uint32_t numbers[kRing];
  Record* records[kRing] = {};
  for (size_t at = 0; at < count + 2 * kLead; ++at) {
    if (at < count) {
      const uint64_t hash = hashes[at % kRing] = mix(keys.bits[first + at]);
      index_[shard_of(hash)].prefetch(hash);
    }
    if (const size_t k = at - kLead; k < count) {  // Before the start, k wraps around.
      const uint64_t hash = hashes[k % kRing];
      numbers[k % kRing] = index_[shard_of(hash)].find(hash, [](uint32_t) { return true; });
      Record* likely = records[k % kRing] = record(numbers[k % kRing]);
      for (size_t line = 0; line < row_end; line += 64) __builtin_prefetch(reinterpret_cast<char*>(likely) + line);
      __builtin_prefetch(reinterpret_cast<char*>(likely) + row_end);
      if (keys.text) __builtin_prefetch(&text_of(likely)), __builtin_prefetch(text_of(likely).letters + Text::kShort - 1);
    }
    if (const size_t k = at - kLead * 3 / 2; keys.text && k < count) __builtin_prefetch(text(records[k % kRing]).data());
    const size_t k = at - 2 * kLead, i = first + k;
    if (k >= count) continue;
    uint32_t number = numbers[k % kRing];
    Record* found = records[k % kRing];
    if (keys.mark(i) != kKey || (number && !holds(found, keys, i))) {
      number = find_rare(keys, i);
      found = number == kAbsent ? nullptr : record(number);
    } else if (!number) {
      number = kAbsent, found = nullptr;
    }
    visit(i, number, found);
  }
}

inline void Table::find(const Keys& keys, size_t first, size_t count, uint32_t* numbers) const {
  visit(keys, first, count, [=](size_t i, uint32_t number, Record*) { numbers[i - first] = number; });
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
