// The table against std::map, with damaged input, and under many threads. Run under sanitizers.
#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <thread>

#include "runtime/threads.h"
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
    for (size_t i = 0; i < size; ++i) names.push_back(std::to_string(random() % range));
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

}  // namespace

int main() {
  set_thread_count(4);
  agrees_with_a_map(false, false);
  agrees_with_a_map(true, false);
  agrees_with_a_map(true, true);
  survives_damaged_columns();
  is_safe_from_many_threads(false);
  is_safe_from_many_threads(true);
  std::puts("native table tests: ok");
}
