#include "table/eviction.h"

#include <algorithm>

#include "table/table.h"

namespace martlet {
namespace {

constexpr size_t kAhead = 24;

}  // namespace

void EvictionQueue::Bucket::put_lowest_last(size_t count) {
  if (sorted || count == entries.size()) return;
  const auto higher = [](const Entry& a, const Entry& b) { return a.key > b.key; };
  sorted = entries.size() > 32 * count;  // It will last for many steps.
  if (sorted)
    std::sort(entries.begin(), entries.end(), higher);
  else
    std::nth_element(entries.begin(), entries.end() - count, entries.end(), higher);
}

void EvictionQueue::push(uint64_t rank, Entry entry) {
  if (latest_ == buckets_.end() || latest_->first != rank) latest_ = buckets_.try_emplace(rank).first;
  Bucket& bucket = latest_->second;
  bucket.sorted = bucket.entries.empty() || (bucket.sorted && entry.key <= bucket.entries.back().key);
  bucket.entries.push_back(entry);
  ++entries_;
}

void EvictionQueue::add(const Table& table, uint32_t number) {
  if (!built_ || number < kFirstKeyRecord) return;
  built_ = false;  // If memory runs out, the queue is built anew.
  push(rank(table.record(number)->counters), {int64_t(table.record(number)->bits), number});
  built_ = true;
}

void EvictionQueue::forget() {
  buckets_.clear();
  latest_ = buckets_.end();
  built_ = false;
  entries_ = 0;
}

void EvictionQueue::build(const Table& table) {
  forget();
  for (uint32_t number = kFirstKeyRecord; number < table.end(); ++number)
    if (const Record* record = table.record(number); record->live())
      push(rank(record->counters), {int64_t(record->bits), number});
}

size_t EvictionQueue::evict(Table& table, size_t most, uint64_t end) {
  if (!std::exchange(built_, false)) build(table);
  const size_t evicted = drain(table, most, end);
  built_ = true;
  return evicted;
}

size_t EvictionQueue::drain(Table& table, size_t most, uint64_t end) {
  size_t evicted = 0;
  std::vector<std::pair<uint64_t, Entry>> in_use;
  while (evicted < most && !buckets_.empty() && buckets_.begin()->first < end) {
    auto& [bucket_rank, bucket] = *buckets_.begin();
    std::vector<Entry>& entries = bucket.entries;
    const size_t count = std::min(most - evicted, entries.size()), kept = entries.size() - count;
    bucket.put_lowest_last(count);
    for (size_t i = entries.size(); i-- > kept;) {
      if (i >= kept + kAhead) table.prefetch(entries[i - kAhead].number, entries[i - kAhead].key);
      const Entry entry = entries[i];
      const Record* record = table.record(entry.number);
      if (!record->live() || int64_t(record->bits) != entry.key) continue;
      if (const uint64_t now = rank(record->counters); now > bucket_rank)
        push(now, entry);
      else if (record->counters.changed == table.settings().clock)
        in_use.emplace_back(now, entry);
      else
        table.erase(entry.number), ++evicted;
    }
    entries.resize(kept);
    entries_ -= count;
    if (kept) continue;
    buckets_.erase(buckets_.begin());
    latest_ = buckets_.end();
  }
  for (; !in_use.empty(); in_use.pop_back()) push(in_use.back().first, in_use.back().second);
  return evicted;
}

void EvictionQueue::sweep(const Table& table, size_t effort) {
  const auto gone = [&](const Entry& entry) {
    const Record* record = table.record(entry.number);
    return !record->live() || int64_t(record->bits) != entry.key;
  };
  // A key that comes back to the same record has two entries, and no sweep can tell them apart.
  if (entries_ > 4 * table.size() + 4 * effort + 1024) return forget();
  for (size_t done = 0; done < effort && entries_ > table.size() + table.size() / 4;) {
    auto next = buckets_.upper_bound(swept_);
    if (next == buckets_.end()) next = buckets_.begin();
    swept_ = next->first;
    std::vector<Entry>& entries = next->second.entries;
    done += entries.size() + 1;
    entries_ -= entries.size();
    entries.erase(std::remove_if(entries.begin(), entries.end(), gone), entries.end());
    entries_ += entries.size();
    entries.shrink_to_fit();
    if (entries.empty()) buckets_.erase(next);
    latest_ = buckets_.end();
  }
}

}  // namespace martlet
