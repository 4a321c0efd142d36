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
  const ColumnKeys given(columns, table.settings().has_text);
  Table::Claim claim;
  table.claim(given.keys, claim);
  check_distinct(given.keys, claim.fresh);
  table.reserve({&claim});
  if (!columns.counters) table.begin_change();
  table.allocate(given.keys, claim);
  table.create(given.keys, claim, /*fill=*/!columns.counters);
  const size_t dim = table.dim(), slot_width = table.slot_width();
  for (size_t i = 0; i < columns.size; ++i) {
    Record* record = table.record(claim.numbers[i]);
    std::copy_n(columns.rows + i * dim, dim, record->row());
    record->counters.changed = table.settings().clock;
    if (!columns.counters) continue;
    std::copy_n(columns.slots + i * slot_width, slot_width, record->row() + dim);
    record->counters = columns.counters[i];
    record->counters.changed = std::max(record->counters.changed, 1u);
  }
}

void put_pending(Table& table, const Columns& columns) {
  const ColumnKeys given(columns, table.settings().has_text);
  std::vector<uint32_t> counts;
  for (size_t i = 0; i < columns.size; ++i) counts.push_back(columns.counters[i].count);
  std::vector<GradientSource> sources;
  for (const GradientPart& part : table.pending) sources.push_back(part.as_source(1));
  sources.push_back({{given.keys, columns.size, nullptr, kSum, columns.rows, size_t(table.dim())}, 1, true, counts.data()});
  Gradients merged(1);
  merged[0].merge(sources, table.dim(), 0, 1);
  table.pending = std::move(merged);
}

Snapshot::Snapshot(std::shared_ptr<Table> table) : table_(std::move(table)) {
  std::unique_lock lock(table_->mutex);
  settings_ = table_->settings();
  size_ = table_->size();
  end_ = table_->end();
  preserved_.resize(end_);
  for (GradientPart& part : table_->pending) {
    const Keys keys = part.keys();
    for (size_t i = 0; i < keys.size; ++i)
      pending_.push_back({keys.bits[i], keys.mark(i), {part.count(i), 0, 0},
                          std::string(keys.text ? keys.text[i] : ""), {part.row(i), part.row(i + 1)}});
  }
  table_->snapshots.push_back(this);
}

Snapshot::~Snapshot() {
  std::unique_lock lock(table_->mutex);
  auto& open = table_->snapshots;
  open.erase(std::find(open.begin(), open.end(), this));
}

void Snapshot::preserve(uint32_t number) {
  if (number < cursor_ || number >= end_ || preserved_[number]) return;
  if (Record* record = table_->record(number); record->live())
    copies_.push_back({record->bits, mark_of(number), record->counters,
                       std::string(settings_.has_text ? table_->text(record) : ""),
                       {record->row(), record->row() + table_->dim() + table_->slot_width()}});
  preserved_[number] = true;
}

inline void Snapshot::emit(Columns& out, size_t at, uint64_t bits, Mark mark, const Counters& counters,
                           std::string_view text, const float* values, int slot_width) {
  const int dim = settings_.dim;
  if (settings_.has_text) text_ += text;
  out.keys[at] = settings_.has_text ? text_.size() : bits;
  out.marks[at] = mark;
  out.counters[at] = counters;
  float *row = out.rows + at * dim, *slots = out.slots + at * slot_width;
  each(dim, [=](int i) { row[i] = values[i]; });
  each(slot_width, [=](int i) { slots[i] = values[dim + i]; });
}

void Snapshot::drain(std::deque<Copy>& copies, Columns& out, size_t filled) {
  for (; filled < out.size && !copies.empty(); copies.pop_front()) {
    const Copy& copy = copies.front();
    emit(out, filled++, copy.bits, copy.mark, copy.counters, copy.text, copy.values.data(),
         int(copy.values.size()) - settings_.dim);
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
      if (preserved_[cursor_] || !record->live()) continue;
      emit(out, filled++, record->bits, mark_of(cursor_), record->counters,
           settings_.has_text ? table_->text(record) : "", record->row(), table_->slot_width());
    }
  });
  drain(copies_, out, filled);
}

void Snapshot::read_pending(Columns& out) {
  text_.clear();
  drain(pending_, out, 0);
}

}  // namespace martlet
