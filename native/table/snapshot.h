// Records in and out of a table, as columns. Every way of saving and loading goes through here.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "table/table.h"

namespace martlet {

// Arrays that the caller owns, with one entry for each record. embeddings/native.py mirrors it.
struct Columns {
  uint64_t size;
  uint64_t* keys;  // an integer key, or where a string key ends in `text`
  uint8_t* marks;
  Counters* counters;
  float *rows, *slots;
  const char* text;
  uint64_t text_size;
};

// The keys of some columns, checked.
class ColumnKeys {
 public:
  ColumnKeys(const Columns& columns, bool has_text);
  ColumnKeys(const ColumnKeys&) = delete;
  Keys keys;

 private:
  TextKeys strings_;
};

// What a table consists of, and in a delta what it has lost. embeddings/native.py lists the same.
enum Part : int64_t { kRecords, kPending, kWaiting, kRemoved, kWaitingRemoved };

// Sets rows, and counters and slots if they are given. The keys must be distinct. Here and below,
// the keys of other workers are passed over.
void put(Table& table, const Columns& columns);
// Adds accumulated gradients, which a snapshot gives with the gradient in the place of the row.
void put_pending(Table& table, const Columns& columns);
// Puts back a part of what a snapshot gave.
void restore(Table& table, Part part, const Columns& columns);

// The table as it was at one moment. Opening it copies nothing: until it has been read, the table
// hands over each record that it is about to change.
class Snapshot {
 public:
  // With `changes`, it has only what has changed since start_delta(), if that was ever called.
  explicit Snapshot(std::shared_ptr<Table> table, bool changes = false);
  Snapshot(const Snapshot&) = delete;
  ~Snapshot();

  const Settings& settings() const { return settings_; }
  size_t size() const { return size_; }  // keys, without the default and missing records
  uint32_t since() const { return removals_.since; }

  // Fills up to out.size records, and sets it to how many. `out.text` lasts until the next call.
  void read(Columns& out);
  void read(Part part, Columns& out);
  void preserve(uint32_t number);

 private:
  struct Copy {
    uint64_t bits;
    Mark mark;
    Counters counters;
    std::string text;
    std::vector<float> values;
  };
  void emit(Columns& out, size_t at, uint64_t bits, Mark mark, const Counters& counters,
            std::string_view text, const float* row, const float* slots, int slot_width);
  void read_removed(Columns& out);
  void copy_pending();
  void drain(std::deque<Copy>& copies, Columns& out, size_t filled);

  std::shared_ptr<Table> table_;
  Settings settings_;
  size_t size_;
  uint32_t cursor_ = 0, end_;
  std::vector<bool> preserved_;
  std::deque<Copy> copies_, pending_;
  std::string text_;
  std::vector<float> spare_;
  Removals removals_;
  size_t removals_read_ = 0;
  std::unique_ptr<Snapshot> waiting_;
};

}  // namespace martlet
