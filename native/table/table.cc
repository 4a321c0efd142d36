#include "table/table.h"

#include <mutex>
#include <stdexcept>

#include "table/snapshot.h"

namespace martlet {
namespace {

const Settings& checked(const Settings& settings) {
  if (settings.dim < 1 || settings.dim > kMostDim) throw std::invalid_argument("the width is out of range");
  if (settings.algorithm < 0 || settings.algorithm >= kAlgorithms)
    throw std::invalid_argument("unknown optimizer");
  if (settings.value_type < 0 || settings.value_type >= kValueTypes) throw std::invalid_argument("unknown value type");
  if (std::min({settings.min_count, settings.max_waiting, settings.max_size, settings.ttl_steps, settings.step}) < 0 ||
      settings.min_count > UINT32_MAX || settings.worker < 0 || settings.worker >= std::max(settings.workers, 1))
    throw std::invalid_argument("a limit is out of range");
  return settings;
}

// Keys wait in a table of their own, so their counts are bounded, saved and shared out like rows.
Settings for_waiting(const Settings& table) {
  Settings settings{};
  settings.dim = 1;
  settings.step = table.step, settings.clock = table.clock;
  settings.max_size = table.max_waiting;
  settings.worker = table.worker, settings.workers = table.workers;
  return settings;
}

}  // namespace

size_t Table::stride(const Settings& settings) {
  const size_t floats = (settings.value_type == kFloat32 ? settings.dim : (settings.dim + 1) / 2) +
                        slot_floats(settings.algorithm, settings.dim);
  return sizeof(Record) + floats * sizeof(float) + (settings.has_text ? sizeof(Text) : 0);
}

Table::Table(const Settings& settings) : settings_(checked(settings)), records_(stride(settings)) {
  records_.reserve(end_);
  settings_.clock = std::max(settings_.clock, 1u);
  record(kDefaultRecord)->counters.changed = 1;
  reset_slots(record(kDefaultRecord));
  if (settings_.min_count > 1) waiting = std::make_shared<Table>(for_waiting(settings_));
}

Table::~Table() {
  std::unique_lock lock(mutex);  // An update may still be writing.
  if (!settings_.has_text) return;
  for (uint32_t number = kFirstKeyRecord; number < end_; ++number) text_of(record(number)).clear();
}

size_t Table::bytes() const {
  size_t total = end_ * records_.stride() + text_bytes_ + free_.capacity() * sizeof(uint32_t);
  for (const Index& shard : index_) total += shard.bytes();
  return total + by_recency_.bytes() + by_count_.bytes() + removals_.bytes() + (waiting ? waiting->bytes() : 0);
}

void Table::check(const Keys& keys) const {
  if (keys.size && bool(keys.text) != bool(settings_.has_text))
    throw std::invalid_argument(keys.text ? "got strings for a table of integer keys"
                                          : "got integers for a table of string keys");
}

uint32_t Table::find_rare(Keys keys, size_t i) const {
  if (const Mark mark = keys.mark(i); mark != kKey) {
    const bool has_missing_row = mark == kMissing && record(kMissingRecord)->live();
    return mark == kDefault ? kDefaultRecord : has_missing_row ? kMissingRecord : kAbsent;
  }
  const uint64_t hash = mix(keys.bits[i]);
  const uint32_t number = index_[shard_of(hash)].find(hash, [&](uint32_t n) { return holds(record(n), keys, i); });
  return number ? number : kAbsent;
}

void Table::claim(const Keys& keys, Claim& claim) const {
  claim.numbers.resize(keys.size);
  claim.spare.resize(is_half() ? dim() : 0);
  vectorized([&] { find(keys, 0, keys.size, claim.numbers.data()); });
  for (size_t i = 0; i < keys.size; ++i) {
    if (claim.numbers[i] != kAbsent) continue;
    claim.fresh.push_back(uint32_t(i));
    if (keys.mark(i) == kKey) ++claim.per_shard[shard_of(mix(keys.bits[i]))];
    if (!keys.text) continue;
    if (keys.text[i].size() > UINT32_MAX) throw std::length_error("a string key is over 4 GB long");
    const size_t bytes = Text::bytes_elsewhere(keys.text[i].size());
    claim.text.emplace_back();
    if (bytes) claim.text.back().reset(new char[bytes]), keys.text[i].copy(claim.text.back().get(), bytes);
  }
}

void Table::reserve(const std::vector<Claim*>& claims) {
  size_t fresh = 0;
  for (int shard = 0; shard < kShards; ++shard) {
    size_t more = 0;
    for (const Claim* claim : claims) more += claim->per_shard[shard];
    index_[shard].reserve(more);
    fresh += more;
  }
  records_.reserve(end_ + fresh);
  if (snapshots.empty()) return;
  preserve(kDefaultRecord);
  preserve(kMissingRecord);
  for (size_t i = 0; i < std::min(fresh, free_.size()); ++i) preserve(free_[free_.size() - 1 - i]);
  for (const Claim* claim : claims)
    for (uint32_t number : claim->numbers)
      if (number != kAbsent) preserve(number);
}

void Table::allocate(const Keys& keys, Claim& claim) noexcept {
  for (uint32_t i : claim.fresh) {
    if (keys.mark(i) != kKey) {
      claim.numbers[i] = kMissingRecord;
      continue;
    }
    ++settings_.inserted;
    if (keys.text) text_bytes_ += Text::bytes_elsewhere(keys.text[i].size());
    claim.numbers[i] = free_.empty() ? end_++ : free_.back();
    if (!free_.empty()) free_.pop_back();
  }
}

void Table::create(const Keys& keys, Claim& claim, bool fill) noexcept {
  vectorized([&] {
    for (size_t k = 0; k < claim.fresh.size(); ++k) {
      if (k + 16 < claim.fresh.size()) {
        const uint64_t ahead = mix(keys.bits[claim.fresh[k + 16]]);
        if (keys.mark(claim.fresh[k + 16]) == kKey) index_[shard_of(ahead)].prefetch(ahead);
      }
      const size_t i = claim.fresh[k];
      Record* made = record(claim.numbers[i]);
      made->counters = {0, uint32_t(settings_.step), settings_.clock};
      if (fill && is_half()) {
        initial_row(keys, i, claim.spare.data()), set_row(made, claim.spare.data());
      } else if (fill) {
        initial_row(keys, i, made->row());
      }
      if (fill) reset_slots(made);
      if (keys.mark(i) != kKey) continue;
      made->bits = keys.bits[i];
      if (keys.text) {
        Text& text = text_of(made);
        text.size = uint32_t(keys.text[i].size());
        if (claim.text[k])
          text.elsewhere = claim.text[k].release();
        else
          keys.text[i].copy(text.letters, Text::kShort);
      }
      const uint64_t hash = mix(keys.bits[i]);
      index_[shard_of(hash)].insert(hash, claim.numbers[i]);
    }
  });
}

void Table::remove(const Keys& keys) {
  check(keys);
  begin_change();
  for (size_t i = 0; i < keys.size; ++i) {
    uint32_t number;
    find(keys, i, 1, &number);
    if (number != kAbsent && number >= kFirstKeyRecord) erase(number);
  }
}

void Table::erase(uint32_t number) {
  Record* gone = record(number);
  preserve(number);
  const std::string_view key = settings_.has_text ? text(gone) : "";
  removals_.note(number, gone->bits, settings_.has_text ? &key : nullptr);
  free_.push_back(number);
  const uint64_t hash = mix(gone->bits);
  index_[shard_of(hash)].erase(hash, number);
  gone->counters = {};
  if (!settings_.has_text) return;
  text_bytes_ -= Text::bytes_elsewhere(text_of(gone).size);
  text_of(gone).clear();
}

void Table::enqueue(const Claim& claim) {
  if (!has_limits()) return;
  for (size_t k = 0; k < claim.fresh.size(); ++k) {
    if (k + 32 < claim.fresh.size()) prefetch(claim.numbers[claim.fresh[k + 32]]);
    by_recency_.add(*this, claim.numbers[claim.fresh[k]]);
    by_count_.add(*this, claim.numbers[claim.fresh[k]]);
  }
}

void Table::evict(size_t step_keys) {
  if (settings_.ttl_steps) {
    const int64_t end = std::max<int64_t>(settings_.step - settings_.ttl_steps + 1, 0);
    settings_.evicted += by_recency_.evict(*this, SIZE_MAX, end);
  }
  if (settings_.max_size) {
    const int64_t workers = std::max(settings_.workers, 1);
    const size_t share = settings_.max_size / workers + (settings_.worker < settings_.max_size % workers);
    EvictionQueue& queue = settings_.policy == kLfu ? by_count_ : by_recency_;
    settings_.evicted += queue.evict(*this, size() - std::min(size(), share), UINT64_MAX);
  }
  by_recency_.sweep(*this, 8 * step_keys);
  by_count_.sweep(*this, 8 * step_keys);
}

void Table::adopt(const Settings& saved) {
  use_algorithm(saved.algorithm, saved.initial_accumulator);
  follow(saved);
  settings_.slot_step = saved.slot_step;
  settings_.inserted = saved.inserted;
  settings_.evicted = saved.evicted;
  if (!waiting) return;
  std::unique_lock lock(waiting->mutex);
  waiting->follow(saved);
}

void Table::start_delta() {
  removals_.restart(settings_.clock, end_, free_);
  if (!waiting) return;
  std::unique_lock lock(waiting->mutex);
  waiting->follow(settings_);
  waiting->start_delta();
}

void Table::use_algorithm(int32_t algorithm, float initial_accumulator) {
  if (algorithm == settings_.algorithm) {
    settings_.initial_accumulator = initial_accumulator;
    return;
  }
  Settings wanted = settings_;
  wanted.algorithm = algorithm;
  wanted.initial_accumulator = initial_accumulator;
  wanted.slot_step = 0;
  ++wanted.clock;
  Records old(stride(checked(wanted)));
  old.reserve(end_);
  for (uint32_t number = 0; number < end_; ++number) preserve(number);
  const int old_width = row_floats_ + slot_width();
  std::swap(old, records_);
  settings_ = wanted;
  for (uint32_t number = 0; number < end_; ++number) {
    if (!old[number]->live()) continue;
    Record* moved = record(number);
    std::memcpy(moved, old[number], sizeof(Record) + row_floats_ * sizeof(float));
    moved->counters.changed = settings_.clock;
    reset_slots(moved);
    if (settings_.has_text) std::memcpy(&text_of(moved), old[number]->row() + old_width, sizeof(Text));
  }
}

inline void Table::reset_slots(Record* record) const {
  // Only Adagrad's and Ftrl's first slot starts elsewhere than at zero.
  float* slots = this->slots(record);
  const float start = settings_.initial_accumulator;
  const int width = dim();
  each(slot_width(), [=](int i) { slots[i] = i < width ? start : 0; });
}

void Table::preserve(uint32_t number) {
  for (Snapshot* snapshot : snapshots) snapshot->preserve(number);
}

}  // namespace martlet
