// The table against std::map, with damaged input, and under many threads. Run under sanitizers.
#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <thread>

#include "runtime/threads.h"
#include "table/exchange.h"
#include "table/lookup.h"
#include "table/snapshot.h"
#include "table/update.h"

using namespace martlet;

#define CHECK(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()

namespace {

constexpr int kDim = 19;  // One full vector and a tail.
using Contents = std::map<std::string, float>;

std::shared_ptr<Table> make_table(bool has_text) {
  Settings settings{};
  settings.dim = kDim;
  settings.has_text = has_text;
  return std::make_shared<Table>(settings);
}

// With `collide`, all strings of one length hash alike, so only their text tells them apart.
struct Batch {
  std::vector<std::string> names;
  TextKeys arrays;
  std::vector<float> matrix;
  Bags bags;

  Batch(std::mt19937_64& random, size_t size, uint64_t range, bool has_text, bool collide = false)
      : matrix(size * kDim, 1) {
    for (size_t i = 0; i < size; ++i) {
      const uint64_t key = random() % range;  // Some strings are too long to lie in their records.
      names.push_back(std::string(has_text ? key % 4 * 11 : 0, '0') + std::to_string(key));
    }
    for (const std::string& name : names) {
      arrays.add(name);
      if (!has_text || collide) arrays.bits.back() = collide ? name.size() : std::stoull(name);
    }
    bags = {{size, arrays.bits.data(), has_text ? arrays.text.data() : nullptr}, size, nullptr, kSum, matrix.data(), kDim};
  }
};

// SGD at a rate of -1 on gradients of 1, so that a row counts its key's sightings.
void train(Table& table, const Batch& batch, Algorithm algorithm = kSgd) {
  Rule rule{};
  rule.algorithm = algorithm;
  std::vector<Optimizer> optimizers{{rule, -1, 0}};
  CHECK(update({{&table, {{batch.bags}}}}, optimizers, true));
}

struct Chunk {
  static constexpr size_t kSize = 50;
  std::vector<uint64_t> keys = std::vector<uint64_t>(kSize);
  std::vector<uint8_t> marks = std::vector<uint8_t>(kSize);
  std::vector<Counters> counters = std::vector<Counters>(kSize);
  std::vector<float> rows = std::vector<float>(kSize * kDim), slots = std::vector<float>(kSize * kDim * 3);

  Columns columns() {
    Columns made{};
    made.size = kSize;
    made.keys = keys.data();
    made.marks = marks.data();
    made.counters = counters.data();
    made.rows = rows.data();
    made.slots = slots.data();
    return made;
  }
};

template <class Between>
Contents read_all(Snapshot& snapshot, Between between_chunks) {
  Contents contents;
  for (Chunk chunk;; between_chunks()) {
    Columns out = chunk.columns();
    snapshot.read(out);
    if (out.size == 0) break;
    const ColumnKeys read(out, snapshot.settings().has_text);
    for (size_t i = 0; i < out.size; ++i) {
      if (out.marks[i] != kKey) continue;
      const float* row = &chunk.rows[i * kDim];
      CHECK(row[0] == row[kDim - 1] && row[0] == out.counters[i].count);
      const std::string key = read.keys.text ? std::string(read.keys.text[i]) : std::to_string(out.keys[i]);
      CHECK(contents.emplace(key, row[0]).second);
    }
  }
  CHECK(contents.size() == snapshot.size());
  return contents;
}

void agrees_with_a_map(bool has_text, bool collide) {
  std::mt19937_64 random(1);
  const auto table = make_table(has_text);
  const uint64_t range = collide ? 150 : 3000;
  Contents expected;
  const auto change = [&] {
    const Batch seen(random, random() % (random() % 20 || collide ? 100 : 12000), range, has_text, collide);
    train(*table, seen, random() % 30 ? kSgd : kMomentum);
    for (const std::string& name : seen.names) ++expected[name];
    const Batch gone(random, random() % 100, range, has_text, collide);
    std::unique_lock lock(table->mutex);
    table->remove(gone.bags.keys);
    for (const std::string& name : gone.names) expected.erase(name);
  };
  for (int round = 0; round < 8; ++round) {
    change();
    const Contents before = expected;
    Snapshot snapshot(table);
    change();
    CHECK(read_all(snapshot, change) == before);
    Batch asked(random, 5000, range, has_text, collide);
    lookup({{table.get(), asked.bags, false}});
    for (size_t i = 0; i < asked.names.size(); ++i)
      CHECK(asked.matrix[i * kDim] == (expected.count(asked.names[i]) ? expected[asked.names[i]] : 0));
    CHECK(table->size() == expected.size());
  }
  CHECK(table->end() <= range + kFirstKeyRecord);  // Freed records were used again.
}

void survives_damaged_columns() {
  std::mt19937_64 random(2);
  const std::string text(64, 'x');
  int accepted = 0, refused = 0;
  const std::shared_ptr<Table> tables[] = {make_table(false), make_table(true)};
  for (int round = 0; round < 4000; ++round) {
    Table& table = *tables[round % 2];
    Chunk chunk;
    Columns columns = chunk.columns();
    columns.size = random() % 6;
    columns.text = text.data();
    columns.text_size = random() % text.size();
    for (size_t i = 0; i < columns.size; ++i) {
      chunk.keys[i] = random() % 8 ? i * 5 + random() % 6 : random();
      chunk.marks[i] = random() % 8 ? 0 : random() % 5;
    }
    try {
      random() % 4 ? put(table, columns) : put_pending(table, columns);
      ++accepted;
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  CHECK(accepted > 500 && refused > 500);
}

void is_safe_from_many_threads(bool has_text) {
  const auto table = make_table(has_text);
  std::vector<std::thread> threads;
  for (int number = 0; number < 6; ++number)
    threads.emplace_back([&, number] {
      std::mt19937_64 random(number);
      for (int round = 0; round < 8; ++round) {
        Batch batch(random, 9000, 20000, has_text);
        if (number % 3 == 0) train(*table, batch);
        if (number % 3 == 1) lookup({{table.get(), batch.bags, true}});
        for (size_t i = 0; i < batch.names.size(); ++i) CHECK(batch.matrix[i * kDim] == batch.matrix[i * kDim + 18]);
        if (number % 3 != 2) continue;
        Snapshot snapshot(table);
        size_t sightings = 0;
        for (const auto& [key, count] : read_all(snapshot, [] {})) sightings += size_t(count);
        CHECK(sightings == size_t(snapshot.settings().step) * 9000);  // Whole steps only.
      }
    });
  for (std::thread& thread : threads) thread.join();
  CHECK(table->settings().step == 16);
}

void keeps_its_limits_under_snapshots(bool has_text, Policy policy) {
  Settings settings = make_table(has_text)->settings();
  settings.min_count = 2, settings.max_waiting = 9000, settings.max_size = 6000, settings.ttl_steps = 3;
  settings.policy = policy, settings.value_type = policy == kLru ? kBfloat16 : kFloat16;
  const auto table = std::make_shared<Table>(settings);
  table->start_delta();
  std::thread reader([&] {
    for (int i = 0; i < 8; ++i) {
      Snapshot snapshot(table, i % 2);
      Chunk chunk;
      for (Part part : {kRecords, kWaiting, kRemoved, kWaitingRemoved})
        for (Columns out = chunk.columns(); out.size;) snapshot.read(part, out = chunk.columns());
    }
  });
  std::mt19937_64 random(3);
  for (int step = 0; step < 12; ++step) train(*table, Batch(random, 9000, 20000, has_text), kRowwiseAdagrad);
  reader.join();
  CHECK(table->size() == 6000 && table->waiting->size() <= 9000);
  CHECK(table->settings().inserted - table->settings().evicted == 6000);
}

// Three workers in one process, of which only the first has rows to train on.
void shards_act_as_one_table(bool has_text) {
  constexpr int kWorkers = 3;
  const auto whole = make_table(has_text);
  std::vector<std::unique_ptr<Table>> shards;
  for (Settings settings = whole->settings(); int(shards.size()) < kWorkers; ++settings.worker)
    settings.workers = kWorkers, shards.push_back(std::make_unique<Table>(settings));
  std::mt19937_64 random(4);
  Batch seen(random, 700, 500, has_text), asked(random, 300, 700, has_text);
  train(*whole, seen);
  const std::vector<Message> gradients = send({{shards[0].get(), {{seen.bags}}}}, kWorkers);
  const std::vector<Message> keys = ask({shards[0].get()}, {{shards[0].get(), asked.bags, false}}, kWorkers);
  Message rows;
  for (int w = 0; w < kWorkers; ++w) {
    std::vector<float> defaults, tickets(kTickets);
    tickets[receive({shards[w].get()}, {gradients[w].data(), gradients[w].size()}, 1, defaults)[0]] = 1;
    std::vector<Optimizer> optimizers{{Rule{}, -1, 0}};
    CHECK(update({{shards[w].get(), {}, 0, true, tickets.data()}}, optimizers, true));
    const Message answered = answer({shards[w].get()}, {keys[w].data(), keys[w].size()}, 1)[0];
    rows.insert(rows.end(), answered.begin(), answered.end());
  }
  read({shards[0].get()}, {{shards[0].get(), asked.bags, false}}, {rows.data(), rows.size()}, kWorkers);
  const std::vector<float> from_shards = asked.matrix;
  lookup({{whole.get(), asked.bags, false}});
  CHECK(from_shards == asked.matrix && shards[0]->size() + shards[1]->size() + shards[2]->size() == whole->size());
  for (size_t size = 0; size < rows.size(); size += 37) {
    const Message cut(rows.begin(), rows.begin() + size);
    try {
      read({shards[0].get()}, {}, {cut.data(), cut.size()}, kWorkers);
      CHECK(!"a message that is cut short was read");
    } catch (const std::invalid_argument&) {
    }
  }
}

}  // namespace

int main() {
  set_thread_count(4);
  agrees_with_a_map(false, false);
  agrees_with_a_map(true, false);
  agrees_with_a_map(true, true);
  survives_damaged_columns();
  is_safe_from_many_threads(false);
  is_safe_from_many_threads(true);
  for (bool has_text : {false, true}) {
    keeps_its_limits_under_snapshots(has_text, has_text ? kLfu : kLru);
    shards_act_as_one_table(has_text);
  }
  std::puts("native table tests: ok");
}
