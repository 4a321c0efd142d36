#include "ops/features.h"

#include "runtime/threads.h"
#include "table/registry.h"

namespace martlet {

Signature FeatureLayout::signature() {
  return {{"ids: id_types", "offsets: offset_count * int64", "marks: mark_count * uint8"},
          {},
          {"id_types: list({int64, uint64, string}) >= 0", "offset_count: int >= 0", "mark_count: int >= 0",
           "matrix_count: int >= 0", "tables: list(int)", "features: list(int)", "names: string"}};
}

FeatureLayout::FeatureLayout(Attributes& attributes)
    : handles(attributes.list<int64_t>("tables")),
      specs(attributes.list<FeatureSpec>("features")),
      id_count(attributes.length("id_types")),
      offset_count(attributes.integer("offset_count")),
      mark_count(attributes.integer("mark_count")),
      matrix_count(attributes.integer("matrix_count")) {
  names.emplace_back();
  for (char letter : attributes.text("names")) letter == '\n' ? void(names.emplace_back()) : names.back().push_back(letter);
  names.resize(specs.size());
  size_t with_offsets = 0, with_marks = 0;
  for (const FeatureSpec& spec : specs) {
    require(size_t(spec.table) < handles.size() && size_t(spec.matrix) < matrix_count && spec.combiner <= kSqrtN,
            "a feature is out of range");
    with_offsets += spec.combiner >= 0;
    with_marks += spec.has_marks != 0;
  }
  require(specs.size() == id_count && with_offsets == offset_count && with_marks == mark_count,
          "the features do not match the inputs");
}

Features::Features(const FeatureLayout& layout, Call& call)
    : bags(layout.id_count),
      layout_(layout),
      ids_(call.inputs(layout.id_count)),
      offsets_(call.inputs(layout.offset_count)),
      marks_(call.inputs(layout.mark_count)),
      strings_(layout.id_count),
      rows_(layout.matrix_count),
      widths_(layout.matrix_count) {
  for (int64_t handle : layout.handles) tables.push_back(get_table(handle));

  std::vector<size_t> with_text;
  size_t text_count = 0;
  for (size_t f = 0; f < ids_.size(); ++f)
    if (ids_[f].type() == TF_STRING) with_text.push_back(f), text_count += ids_[f].size();
  parallel_for(with_text.size(), text_count, [&](size_t t) {
    const size_t f = with_text[t], size = ids_[f].size();
    const TF_TString* strings = ids_[f].data<TF_TString>();
    strings_[f].bits.reserve(size);
    strings_[f].text.reserve(size);
    for (size_t i = 0; i < size; ++i) strings_[f].add(text_of(strings + i));
  });

  const Tensor *offsets = offsets_.data(), *marks = marks_.data();
  for (size_t f = 0; f < ids_.size(); ++f) {
    const FeatureSpec& spec = layout.specs[f];
    try {
      read(f, spec.combiner >= 0 ? offsets++ : nullptr, spec.has_marks ? marks++ : nullptr);
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(layout.names[f] + ": " + error.what());
    }
  }
}

void Features::read(size_t f, const Tensor* offsets, const Tensor* marks) {
  const FeatureSpec& spec = layout_.specs[f];
  Bags& feature = bags[f];
  Keys& keys = feature.keys;
  keys.size = feature.count = ids_[f].size();
  const bool has_text = ids_[f].type() == TF_STRING;
  keys.bits = has_text ? strings_[f].bits.data() : ids_[f].data<uint64_t>();
  keys.text = has_text ? strings_[f].text.data() : nullptr;
  if (marks) {
    require(marks->size() == keys.size, "the mask and the ids differ in size");
    keys.marks = marks->data<uint8_t>();
  }
  if (spec.check_sign)
    for (size_t i = 0; i < keys.size; ++i)
      require(keys.bits[i] >> 63 == 0 || keys.mark(i) != kKey,
              "an id is out of range for this table: one table cannot hold both negative ids and ids from 2**63");
  if (offsets) {
    const int64_t *first = offsets->data<int64_t>(), *end = first + offsets->size();
    require(first != end && *first == 0 && size_t(end[-1]) == keys.size && std::is_sorted(first, end),
            "offsets must rise from 0 to the number of values");
    feature.offsets = first;
    feature.count = offsets->size() - 1;
    feature.combiner = Combiner(spec.combiner);
  }
  require(widths_[spec.matrix] == 0 || rows_[spec.matrix] == int64_t(feature.count),
          "it has another number of rows than the features before it");
  rows_[spec.matrix] = feature.count;
  widths_[spec.matrix] += tables[spec.table]->dim();
}

std::vector<Lookup> Features::lookups() const {
  std::vector<Lookup> all;
  for (size_t f = 0; f < bags.size(); ++f)
    all.push_back({tables[layout_.specs[f].table].get(), bags[f], layout_.specs[f].fresh_rows != 0});
  return all;
}

void Features::attach(size_t matrix, float* data) {
  for (size_t f = 0; f < bags.size(); ++f) {
    if (size_t(layout_.specs[f].matrix) != matrix) continue;
    bags[f].matrix = data;
    bags[f].stride = widths_[matrix];
    if (data) data += tables[layout_.specs[f].table]->dim();
  }
}

}  // namespace martlet
