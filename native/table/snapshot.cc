#include "table/snapshot.h"

#include <mutex>
#include <stdexcept>

namespace martlet {
namespace {

Mark mark_of(uint32_t number) {
  return number == kDefaultRecord ? kDefault : number == kMissingRecord ? kMissing : kKey;
}

// Two records for one key would corrupt the index, and files are not trusted.
void check_distinct(const Keys& keys, const std::vector<uint32_t>& positions) {
  size_t capacity = 16;
  while (capacity < 4 * positions.size()) capacity *= 2;
  std::vector<uint32_t> places(capacity);
  for (uint32_t i : positions) {
    const Mark mark = keys.mark(i);
    size_t at = (mark == kKey ? mix(keys.bits[i]) : 0) & (capacity - 1);
    for (; places[at]; at = (at + 1) & (capacity - 1)) {
      const uint32_t j = places[at] - 1;
      const bool same_key = keys.bits[i] == keys.bits[j] && (!keys.text || keys.text[i] == keys.text[j]);
      if (keys.mark(j) == mark && (mark != kKey || same_key)) throw std::invalid_argument("a key is repeated");
    }
    places[at] = i + 1;
  }
}

// Every worker has the default record, and the first has the missing id's.
bool is_own(const Table& table, const Keys& keys, size_t i) {
  const Mark mark = keys.mark(i);
  return mark == kKey ? table.owns(keys.bits[i]) : mark == kDefault || table.settings().worker == 0;
}

// Those of some keys that belong to a table's worker.
class OwnKeys {
 public:
  OwnKeys(const Table& table, const Keys& all) : keys(all) {
    if (table.settings().workers <= 1) return;
    for (size_t i = 0; i < all.size; ++i) {
      if (!is_own(table, all, i)) continue;
      positions_.push_back(i), bits_.push_back(all.bits[i]), marks_.push_back(all.mark(i));
      if (all.text) text_.push_back(all.text[i]);
    }
    keys = {bits_.size(), bits_.data(), all.text ? text_.data() : nullptr, marks_.data()};
  }
  size_t position(size_t k) const { return positions_.empty() ? k : positions_[k]; }

  Keys keys;

 private:
  std::vector<size_t> positions_;
  std::vector<uint64_t> bits_;
  std::vector<uint8_t> marks_;
  std::vector<std::string_view> text_;
};

}  // namespace

ColumnKeys::ColumnKeys(const Columns& columns, bool has_text)
    : keys{columns.size, columns.keys, nullptr, columns.marks} {
  if (columns.size >= (uint64_t(1) << 30)) throw std::length_error("at most 2^30 keys at a time");
  for (size_t i = 0; i < keys.size; ++i)
    if (keys.mark(i) == kPadding) throw std::invalid_argument("a record has an unknown mark");
  if (!has_text) return;
  for (uint64_t i = 0, begin = 0; i < columns.size; begin = columns.keys[i++]) {
    if (columns.keys[i] < begin || columns.keys[i] > columns.text_size)
      throw std::invalid_argument("a string key lies outside its text");
    strings_.add({columns.text + begin, columns.keys[i] - begin});
  }
  keys.bits = strings_.bits.data();
  keys.text = strings_.text.data();
}

void put(Table& table, const Columns& columns) {
  const ColumnKeys all(columns, table.settings().has_text);
  const OwnKeys given(table, all.keys);
  Table::Claim claim;
  table.claim(given.keys, claim);
  check_distinct(given.keys, claim.fresh);
  table.reserve({&claim});
  const Settings before = table.settings();
  if (!columns.counters) table.begin_change();
  table.allocate(given.keys, claim);
  table.create(given.keys, claim, /*fill=*/!columns.counters);
  const size_t dim = table.dim(), slot_width = table.slot_width();
  vectorized([&] {
    for (size_t k = 0; k < given.keys.size; ++k) {
      const size_t i = given.position(k);
      Record* record = table.record(claim.numbers[k]);
      table.set_row(record, columns.rows + i * dim);
      record->counters.changed = table.settings().clock;
      if (!columns.counters) continue;
      std::copy_n(columns.slots + i * slot_width, slot_width, table.slots(record));
      record->counters = columns.counters[i];
      record->counters.changed = std::max(record->counters.changed, 1u);
    }
  });
  if (!columns.counters) return table.enqueue(claim);
  table.adopt(before);  // Saved records were counted when they were first inserted.
  table.forget_order();
}

void restore(Table& table, Part part, const Columns& columns) {
  if (part == kRecords) return put(table, columns);
  if (part == kPending) return put_pending(table, columns);
  if (part == kRemoved) return table.remove(ColumnKeys(columns, table.settings().has_text).keys);
  if (!table.waiting) return;
  std::unique_lock lock(table.waiting->mutex);
  restore(*table.waiting, part == kWaiting ? kRecords : kRemoved, columns);
}

void put_pending(Table& table, const Columns& columns) {
  ColumnKeys given(columns, table.settings().has_text);
  std::vector<uint32_t> counts;
  std::vector<uint8_t> marks;
  for (size_t i = 0; i < columns.size; ++i) {
    counts.push_back(columns.counters[i].count);
    const bool derived = given.keys.mark(i) == kDefault && table.settings().workers <= 1;  // by Upkeep
    marks.push_back(is_own(table, given.keys, i) && !derived ? given.keys.mark(i) : kPadding);
  }
  given.keys.marks = marks.data();
  std::vector<GradientSource> sources;
  for (const GradientPart& part : table.pending) sources.push_back(part.as_source(1));
  sources.push_back({{given.keys, columns.size, nullptr, kSum, columns.rows, size_t(table.dim())}, 1, true, counts.data()});
  Gradients merged(1);
  merged[0].merge(sources, table.dim(), 0, 1);
  table.pending = std::move(merged);
}

Snapshot::Snapshot(std::shared_ptr<Table> table, bool changes) : table_(std::move(table)), spare_(table_->dim()) {
  std::unique_lock lock(table_->mutex);
  settings_ = table_->settings();
  size_ = table_->size();
  end_ = table_->end();
  preserved_.resize(end_);
  if (changes) removals_ = table_->removals();
  if (table_->waiting) waiting_ = std::make_unique<Snapshot>(table_->waiting, changes);
  copy_pending();
  table_->snapshots.push_back(this);
}

void Snapshot::copy_pending() {
  // Workers hold the default row's gradient, the sum of those of keys without a row. A save of one
  // worker states it too, because a shard that loads the save cannot tell which other keys have rows.
  const bool derives_default = table_->waiting && settings_.workers <= 1;
  std::vector<float> of_default;
  for (GradientPart& part : table_->pending) {
    const Keys keys = part.keys();
    table_->visit(keys, 0, keys.size, [&](size_t i, uint32_t, Record* record) {
      pending_.push_back({keys.bits[i], keys.mark(i), {part.count(i), 0, 0},
                          std::string(keys.text ? keys.text[i] : ""), {part.row(i), part.row(i + 1)}});
      if (!derives_default || record || keys.mark(i) != kKey) return;
      of_default.resize(settings_.dim);
      for (int j = 0; j < settings_.dim; ++j) of_default[j] += part.row(i)[j];
    });
  }
  if (!of_default.empty()) pending_.push_back({0, kDefault, {}, "", std::move(of_default)});
}

Snapshot::~Snapshot() {
  std::unique_lock lock(table_->mutex);
  auto& open = table_->snapshots;
  open.erase(std::find(open.begin(), open.end(), this));
}

void Snapshot::preserve(uint32_t number) {
  if (number < cursor_ || number >= end_ || preserved_[number]) return;
  if (Record* record = table_->record(number); record->counters.changed > since()) {
    std::vector<float> values(table_->dim() + table_->slot_width());
    std::copy_n(table_->row(record, spare_.data()), table_->dim(), values.data());
    std::copy_n(table_->slots(record), table_->slot_width(), values.data() + table_->dim());
    copies_.push_back({record->bits, mark_of(number), record->counters,
                       std::string(settings_.has_text ? table_->text(record) : ""), std::move(values)});
  }
  preserved_[number] = true;
}

inline void Snapshot::emit(Columns& out, size_t at, uint64_t bits, Mark mark, const Counters& counters,
                           std::string_view text, const float* row, const float* slots, int slot_width) {
  const int dim = settings_.dim;
  if (settings_.has_text) text_ += text;
  out.keys[at] = settings_.has_text ? text_.size() : bits;
  out.marks[at] = mark;
  out.counters[at] = counters;
  float *out_row = out.rows + at * dim, *out_slots = out.slots + at * slot_width;
  each(dim, [=](int i) { out_row[i] = row[i]; });
  each(slot_width, [=](int i) { out_slots[i] = slots[i]; });
}

void Snapshot::drain(std::deque<Copy>& copies, Columns& out, size_t filled) {
  for (; filled < out.size && !copies.empty(); copies.pop_front()) {
    const Copy& copy = copies.front();
    emit(out, filled++, copy.bits, copy.mark, copy.counters, copy.text, copy.values.data(),
         copy.values.data() + settings_.dim, int(copy.values.size()) - settings_.dim);
  }
  out.size = filled;
  out.text = text_.data();
  out.text_size = text_.size();
}

void Snapshot::read(Columns& out) {
  std::shared_lock lock(table_->mutex);
  text_.clear();
  size_t filled = 0;
  // Copies go first, which frees them early. Past the cursor, records are as they were.
  const size_t from_table = out.size - std::min(copies_.size(), size_t(out.size));
  vectorized([&] {
    for (; filled < from_table && cursor_ < end_; ++cursor_) {
      Record* record = table_->record(cursor_);
      if (preserved_[cursor_] || record->counters.changed <= since()) continue;
      emit(out, filled++, record->bits, mark_of(cursor_), record->counters,
           settings_.has_text ? table_->text(record) : "", table_->row(record, spare_.data()), table_->slots(record),
           table_->slot_width());
    }
  });
  drain(copies_, out, filled);
}

void Snapshot::read_removed(Columns& out) {
  const size_t first = removals_read_;
  out.size = std::min<size_t>(out.size, removals_.keys.size() - first);
  removals_read_ += out.size;
  const uint64_t start = settings_.has_text && first ? removals_.keys[first - 1] : 0;
  for (size_t i = 0; i < out.size; ++i) out.keys[i] = removals_.keys[first + i] - start;
  out.text = removals_.text.data() + start;
  out.text_size = settings_.has_text && out.size ? out.keys[out.size - 1] : 0;
}

void Snapshot::read(Part part, Columns& out) {
  if (part == kRecords) return read(out);
  if (part == kRemoved) return read_removed(out);
  if (part == kPending) return text_.clear(), drain(pending_, out, 0);
  if (waiting_) return waiting_->read(part == kWaiting ? kRecords : kRemoved, out);
  out.size = 0;
}

}  // namespace martlet
