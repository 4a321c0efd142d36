#include "table/exchange.h"

#include <cmath>
#include <mutex>
#include <stdexcept>

#include "table/snapshot.h"

namespace martlet {
namespace {

// Past this, a sum over workers could overflow on one of them alone.
constexpr double kMostSquares = 1e32;

size_t words_for(size_t bytes) { return (bytes + 7) / 8; }

// Appends a section: its two sizes, then keys, marks, text, counts and rows, each padded to a word.
// Requests have width 0, and only gradients have counts.
template <class RowOf>
void write_section(Message& message, const Keys& keys, const std::vector<uint32_t>& chosen, size_t width,
                   const uint32_t* counts, RowOf row_of) {
  const size_t size = chosen.size(), start = message.size();
  size_t text_size = 0;
  if (keys.text)
    for (uint32_t i : chosen) text_size += keys.text[i].size();
  const size_t marks_at = start + 2 + size, text_at = marks_at + words_for(size);
  const size_t counts_at = text_at + words_for(text_size), rows_at = counts_at + words_for(counts ? 4 * size : 0);
  message.resize(rows_at + words_for(size * width * sizeof(float)));
  message[start] = size;
  message[start + 1] = text_size;
  const auto bytes = [&](size_t word) { return reinterpret_cast<char*>(message.data() + word); };
  for (size_t k = 0, text_end = 0; k < size; ++k) {
    const uint32_t i = chosen[k];
    if (keys.text) text_end += keys.text[i].copy(bytes(text_at) + text_end, keys.text[i].size());
    message[start + 2 + k] = keys.text ? text_end : keys.bits[i];
    bytes(marks_at)[k] = keys.mark(i);
    if (counts) std::memcpy(bytes(counts_at) + 4 * k, counts + i, 4);
    if (width) std::memcpy(bytes(rows_at) + k * width * sizeof(float), row_of(i), width * sizeof(float));
  }
}

// A section that has arrived. It points into the mail.
struct Section {
  Columns columns{};
  const uint32_t* counts = nullptr;

  Section(Mail& mail, size_t width, bool has_counts) {
    const uint64_t* sizes = take(mail, 2, 8);
    const size_t size = columns.size = sizes[0];
    columns.keys = take(mail, size, 8);
    columns.marks = reinterpret_cast<uint8_t*>(take(mail, size, 1));
    columns.text = reinterpret_cast<char*>(take(mail, columns.text_size = sizes[1], 1));
    if (has_counts) counts = reinterpret_cast<uint32_t*>(take(mail, size, 4));
    columns.rows = reinterpret_cast<float*>(take(mail, size * width, 4));
  }

  static uint64_t* take(Mail& mail, size_t count, size_t item_bytes) {
    if (count > mail.size * 8 / item_bytes)
      throw std::invalid_argument("a message is cut short: the workers do not run the same lookups");
    const size_t words = words_for(count * item_bytes);
    mail.size -= words;
    return const_cast<uint64_t*>(std::exchange(mail.words, mail.words + words));
  }
};

// The positions of each worker's keys. The first has the missing id, and all have the default row.
std::vector<std::vector<uint32_t>> by_owner(const Keys& keys, int workers) {
  std::vector<std::vector<uint32_t>> chosen(workers);
  for (uint32_t i = 0; i < keys.size; ++i) {
    if (keys.mark(i) != kDefault)
      chosen[keys.mark(i) == kKey ? owner_of(keys.bits[i], workers) : 0].push_back(i);
    else
      for (auto& positions : chosen) positions.push_back(i);
  }
  return chosen;
}

// They keep their memory from step to step: fresh pages would cost more than filling them does.
std::vector<Message>& blank_messages(int workers) {
  thread_local std::vector<Message> messages;
  messages.resize(workers);
  for (Message& message : messages) message.clear();
  return messages;
}

Settings settings_of(const Table& table) {
  std::shared_lock lock(table.mutex);
  return table.settings();
}

// An empty table that gives new and unknown keys the same rows as `table` does.
std::unique_ptr<Table> stand_in(const Table& table) {
  std::shared_lock lock(table.mutex);
  const Settings& real = table.settings();
  Settings settings{};
  settings.dim = real.dim, settings.has_text = real.has_text, settings.value_type = real.value_type;
  settings.initializer = real.initializer, settings.seed = real.seed, settings.min_count = real.min_count;
  auto made = std::make_unique<Table>(settings);
  std::vector<float> spare(real.dim);
  made->set_row(made->record(kDefaultRecord), table.row(table.record(kDefaultRecord), spare.data()));
  return made;
}

}  // namespace

const std::vector<Message>& ask(const std::vector<Table*>& tables, const std::vector<Lookup>& lookups, int workers) {
  std::vector<Message>& messages = blank_messages(workers);
  thread_local GradientPart distinct;
  for (const Table* table : tables) {
    std::vector<GradientSource> sources;
    for (const Lookup& job : lookups)
      if (job.table == table) table->check(job.bags.keys), sources.push_back({{job.bags.keys, job.bags.keys.size}});
    distinct.merge(sources, 0, 0, 1);
    const auto chosen = by_owner(distinct.keys(), workers);
    for (int w = 0; w < workers; ++w)
      write_section(messages[w], distinct.keys(), chosen[w], 0, nullptr, [](size_t) { return ""; });
  }
  return messages;
}

const std::vector<Message>& answer(const std::vector<Table*>& tables, Mail asked, int workers) {
  std::vector<Message>& messages = blank_messages(workers);
  for (Message& message : messages)
    for (const Table* table : tables) {
      std::shared_lock lock(table->mutex);
      const ColumnKeys given(Section(asked, 0, false).columns, table->settings().has_text);
      std::vector<uint32_t> numbers(given.keys.size), found;
      std::vector<float> spare(table->dim());
      vectorized([&] { table->find(given.keys, 0, numbers.size(), numbers.data()); });
      for (uint32_t i = 0; i < numbers.size(); ++i)
        if (numbers[i] != kAbsent) found.push_back(i);
      write_section(message, given.keys, found, table->dim(), nullptr,
                    [&](size_t i) { return table->row(table->record(numbers[i]), spare.data()); });
    }
  return messages;
}

std::vector<KeyCounts> read(const std::vector<Table*>& tables, std::vector<Lookup> lookups, Mail answers, int workers) {
  std::vector<std::vector<Section>> sections(tables.size());
  for (int w = 0; w < workers; ++w)
    for (size_t t = 0; t < tables.size(); ++t) sections[t].emplace_back(answers, tables[t]->dim(), false);
  std::vector<KeyCounts> counts(lookups.size());
  for (size_t t = 0; t < tables.size(); ++t) {  // One at a time, so that it stays in the cache.
    const auto copy = stand_in(*tables[t]);
    for (const Section& section : sections[t]) {
      const ColumnKeys given(section.columns, copy->settings().has_text);
      Table::Claim claim;
      copy->claim(given.keys, claim);
      copy->reserve({&claim});
      copy->allocate(given.keys, claim);
      copy->create(given.keys, claim, /*fill=*/false);
      vectorized([&] {
        for (size_t i = 0; i < given.keys.size; ++i)
          copy->set_row(copy->record(claim.numbers[i]), section.columns.rows + i * copy->dim());
      });
    }
    for (size_t f = 0; f < lookups.size(); ++f)
      if (lookups[f].table == tables[t]) counts[f] = lookup({{copy.get(), lookups[f].bags, lookups[f].fresh_rows}})[0];
  }
  return counts;
}

const std::vector<Message>& send(const std::vector<TableGradients>& batch, int workers) {
  std::vector<Message>& messages = blank_messages(workers);
  thread_local GradientPart merged;
  for (const TableGradients& job : batch) {
    const int dim = job.table->dim();
    for (const GradientSource& source : job.sources) job.table->check(source.bags.keys);
    merged.merge(job.sources, dim, 0, 1);
    if (merged.squares() < kMostSquares) {
      const auto chosen = by_owner(merged.keys(), workers);
      const uint32_t none = 0, *counts = merged.size() ? merged.as_source(1).counts : &none;
      for (int w = 0; w < workers; ++w)
        write_section(messages[w], merged.keys(), chosen[w], dim, counts, [&](size_t i) { return merged.row(i); });
      continue;
    }
    const std::vector<float> fault(dim, NAN);
    const uint64_t bits = 0;
    const uint32_t count = 0;
    const uint8_t mark = kDefault;
    for (Message& message : messages)
      write_section(message, {1, &bits, nullptr, &mark}, {0}, dim, &count, [&](size_t) { return fault.data(); });
  }
  return messages;
}

std::vector<int> receive(const std::vector<Table*>& tables, Mail gradients, int workers, std::vector<float>& defaults) {
  std::vector<TableGradients> batch;
  for (Table* table : tables) batch.push_back({table, {}});
  std::deque<ColumnKeys> keys;
  for (int w = 0; w < workers; ++w)
    for (TableGradients& job : batch) {
      const size_t dim = job.table->dim();
      const Section section(gradients, dim, true);
      keys.emplace_back(section.columns, settings_of(*job.table).has_text);
      const Bags bags{keys.back().keys, section.columns.size, nullptr, kSum, section.columns.rows, dim};
      job.sources.push_back({bags, 1, true, section.counts});
    }
  for (const TableGradients& job : batch) {
    if (!job.table->waiting) continue;
    std::shared_lock lock(job.table->mutex);
    const int dim = job.table->dim();
    defaults.resize(defaults.size() + dim + 1);
    float* sum = defaults.data() + defaults.size() - dim - 1;
    for (const GradientSource& source : job.sources) {
      std::vector<uint32_t> numbers(source.bags.count);
      job.table->find(source.bags.keys, 0, numbers.size(), numbers.data());
      for (size_t i = 0; i < numbers.size(); ++i) {
        if (numbers[i] != kAbsent || source.bags.keys.mark(i) != kKey) continue;
        for (int j = 0; j < dim; ++j) sum[j] += source.bags.row(i)[j];
        ++sum[dim];
      }
    }
  }
  return stage(batch);
}

}  // namespace martlet
