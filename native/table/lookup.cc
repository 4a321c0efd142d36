#include "table/lookup.h"

#include "runtime/threads.h"
#include "table/locks.h"

namespace martlet {
namespace {

constexpr size_t kBagsPerTask = 1024, kBlock = 256;

inline KeyCounts read_bags(const Lookup& job, size_t first_bag, size_t end_bag) {
  const Table& table = *job.table;
  const Bags& bags = job.bags;
  const int dim = table.dim();
  const size_t first_key = bags.begin(first_bag), end_key = bags.begin(end_bag);
  std::vector<float> spare(dim);
  uint32_t numbers[kBlock];
  KeyCounts counts{0, int64_t(end_key - first_key)};
  if (bags.keys.marks)
    for (size_t i = first_key; i < end_key; ++i) counts.all -= bags.keys.marks[i] != kKey;

  // Must be called for every key, in order.
  const auto row_of = [&](size_t i) -> const float* {
    const size_t k = (i - first_key) % kBlock;
    if (k == 0) table.find(bags.keys, i, std::min(kBlock, end_key - i), numbers);
    if (numbers[k] != kAbsent) return table.row(table.record(numbers[k]), spare.data());
    counts.unknown += bags.keys.mark(i) == kKey;
    if (bags.keys.mark(i) == kPadding)
      std::fill(spare.begin(), spare.end(), 0.f);
    else if (job.fresh_rows && (!table.waiting || bags.keys.mark(i) == kMissing))
      table.initial_row(bags.keys, i, spare.data());
    else
      return table.row(table.record(kDefaultRecord), spare.data());
    return spare.data();
  };

  for (size_t bag = first_bag; bag < end_bag; ++bag) {
    float* out = bags.row(bag);
    if (!bags.offsets) {
      __builtin_prefetch(bags.row(std::min(bag + 16, end_bag - 1)), 1);
      const float* row = row_of(bag);
      each(dim, [=](int j) { out[j] = row[j]; });
      continue;
    }
    each(dim, [=](int j) { out[j] = 0; });
    for (size_t i = bags.begin(bag); i < bags.begin(bag + 1); ++i) {
      const float* row = row_of(i);
      each(dim, [=](int j) { out[j] += row[j]; });
    }
    const float weight = bags.weight(bag);
    each(dim, [=](int j) { out[j] *= weight; });
  }
  return counts;
}

}  // namespace

std::vector<KeyCounts> lookup(const std::vector<Lookup>& lookups) {
  std::vector<const Table*> tables;
  std::vector<std::pair<const Lookup*, size_t>> tasks;
  size_t work = 0;
  for (const Lookup& job : lookups) {
    tables.push_back(job.table);
    work += job.bags.keys.size;
    for (size_t bag = 0; bag < job.bags.count; bag += kBagsPerTask) tasks.emplace_back(&job, bag);
  }
  const auto locks = lock_all<std::shared_lock>(std::move(tables));
  for (const Lookup& job : lookups) job.table->check(job.bags.keys);
  std::vector<KeyCounts> by_task(tasks.size()), counts(lookups.size());
  parallel_for(tasks.size(), work, [&](size_t t) {
    const Lookup& job = *tasks[t].first;
    const size_t first = tasks[t].second;
    vectorized([&] { by_task[t] = read_bags(job, first, std::min(first + kBagsPerTask, job.bags.count)); });
  });
  for (size_t t = 0; t < tasks.size(); ++t) {
    KeyCounts& sum = counts[tasks[t].first - lookups.data()];
    sum = {sum.unknown + by_task[t].unknown, sum.all + by_task[t].all};
  }
  return counts;
}

void read_counters(const Table& table, const Keys& keys, Counters* counters) {
  std::shared_lock lock(table.mutex);
  table.check(keys);
  uint32_t numbers[kBlock];
  for (size_t i = 0; i < keys.size; ++i) {
    if (i % kBlock == 0) table.find(keys, i, std::min(kBlock, keys.size - i), numbers);
    counters[i] = numbers[i % kBlock] == kAbsent ? Counters{} : table.record(numbers[i % kBlock])->counters;
  }
}

}  // namespace martlet
