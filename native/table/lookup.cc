#include "table/lookup.h"

#include "runtime/threads.h"
#include "table/locks.h"

namespace martlet {
namespace {

constexpr size_t kBagsPerTask = 1024;

inline KeyCounts read_bags(const Lookup& job, size_t first_bag, size_t end_bag) {
  const Table& table = *job.table;
  const Bags bags = job.bags;  // A copy, which the stores cannot alias.
  const int dim = table.dim();
  const size_t first_key = bags.begin(first_bag), end_key = bags.begin(end_bag);
  std::vector<float> spare(dim);
  KeyCounts counts{0, int64_t(end_key - first_key)};
  if (bags.keys.marks)
    for (size_t i = first_key; i < end_key; ++i) counts.all -= bags.keys.marks[i] != kKey;

  const auto row_of = [&](size_t i, Record* record) -> const float* {
    if (record) return table.row(record, spare.data());
    counts.unknown += bags.keys.mark(i) == kKey;
    if (bags.keys.mark(i) == kPadding)
      std::fill(spare.begin(), spare.end(), 0.f);
    else if (job.fresh_rows && (!table.waiting || bags.keys.mark(i) == kMissing))
      table.initial_row(bags.keys, i, spare.data());
    else
      return table.row(table.record(kDefaultRecord), spare.data());
    return spare.data();
  };

  if (!bags.offsets) {
    table.visit(bags.keys, first_key, end_key - first_key, [&](size_t i, uint32_t, Record* record) {
      __builtin_prefetch(bags.row(std::min(i + 16, end_bag - 1)), 1);
      each(dim, [out = bags.row(i), row = row_of(i, record)](int j) { out[j] = row[j]; });
    });
    return counts;
  }
  for (size_t bag = first_bag; bag < end_bag; ++bag) each(dim, [out = bags.row(bag)](int j) { out[j] = 0; });
  size_t current = first_bag;
  table.visit(bags.keys, first_key, end_key - first_key, [&](size_t i, uint32_t, Record* record) {
    while (bags.begin(current + 1) <= i) ++current;
    each(dim, [out = bags.row(current), row = row_of(i, record)](int j) { out[j] += row[j]; });
  });
  for (size_t bag = first_bag; bag < end_bag; ++bag)
    each(dim, [out = bags.row(bag), weight = bags.weight(bag)](int j) { out[j] *= weight; });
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
  table.visit(keys, 0, keys.size,
              [=](size_t i, uint32_t, Record* record) { counters[i] = record ? record->counters : Counters{}; });
}

}  // namespace martlet
