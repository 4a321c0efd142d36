#include "table/gradients.h"

#include <stdexcept>
#include <utility>

#include "runtime/simd.h"

namespace martlet {

void GradientPart::merge(const std::vector<GradientSource>& sources, int dim, int part, int parts) {
  size_t most = 0;
  bool has_text = false;
  for (const GradientSource& source : sources) {
    most += source.bags.keys.size;
    has_text |= source.bags.keys.text != nullptr;
  }
  dim_ = dim;
  reset(most, has_text);
  vectorized([&] {
    for (const GradientSource& source : sources) add(source, part, parts);
    const float* values = rows_.get();
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < size_ * dim; ++i) squares += values[i] * values[i];
    squares_ = squares;
  });
  if (has_text) own_text();
}

GradientSource GradientPart::as_source(float scale) const {
  return {{keys(), size_, nullptr, kSum, rows_.get(), size_t(dim_)}, scale, true, counts_.data()};
}

void GradientPart::reset(size_t most, bool has_text) {
  if (most >= (size_t(1) << 30)) throw std::length_error("a step holds at most 2^30 ids of one table");
  reindex(std::min(most, std::exchange(size_, 0)));  // As many keys as last time, to stay in the cache.
  bits_.resize(most);
  marks_.resize(most);
  counts_.resize(most);
  text_.resize(has_text ? most : 0);
  if (row_capacity_ < most * dim_) {  // Left uninitialized: only the distinct keys touch it.
    rows_.reset(new (std::align_val_t(64)) float[most * dim_]);
    row_capacity_ = most * dim_;
  }
}

void GradientPart::reindex(size_t expected) {
  size_t capacity = 4 * kBlock;
  while (capacity < 4 * expected) capacity *= 2;
  places_.assign(capacity, 0);
  for (size_t i = 0; i < size_; ++i) {
    size_t at = mix(bits_[i]) & (capacity - 1);
    while (places_[at]) at = (at + 1) & (capacity - 1);
    places_[at] = uint32_t(i + 1);
  }
}

// Writes the position of each id's key, adding those that are new with a sum of zero.
inline void GradientPart::place(const Keys& keys, const uint32_t* ids, const uint64_t* hashes,
                                const float* const* gradients, size_t count, uint32_t* positions) {
  if (2 * (size_ + count) > places_.size()) reindex(size_ + count);
  // Locals, because the compiler cannot tell that the stores leave the members alone.
  uint32_t* const places = places_.data();
  uint64_t* const known_bits = bits_.data();
  uint8_t* const known_marks = marks_.data();
  const size_t mask = places_.size() - 1, first_new = size_;
  const bool plain = !keys.marks && !keys.text;
  size_t size = size_;
  for (size_t k = 0; k < count; ++k) __builtin_prefetch(places + (hashes[k] & mask));
  for (size_t k = 0; k < count; ++k) {
    __builtin_prefetch(gradients[k]);  // Spread over this loop, their misses cost nothing.
    const Mark mark = keys.mark(ids[k]);
    const uint64_t bits = mark == kKey ? keys.bits[ids[k]] : 0;
    // The key is written as if it were new, so that whether it is needs no branch.
    known_bits[size] = bits;
    known_marks[size] = mark;
    if (!plain && !text_.empty()) text_[size] = mark == kKey ? keys.text[ids[k]] : std::string_view();
    for (size_t at = hashes[k] & mask;; at = (at + 1) & mask) {
      const uint32_t is_new = places[at] == 0, position = places[at] - 1 + (-is_new & uint32_t(size + 1));
      if (known_bits[position] != bits || known_marks[position] != mark) continue;
      if (!plain && !text_.empty() && !same_text(text_[position], text_[size])) continue;
      places[at] = position + 1;
      positions[k] = position;
      size += is_new;
      break;
    }
  }
  size_ = size;
  std::fill(counts_.begin() + first_new, counts_.begin() + size, 0);
  std::fill(row(first_new), row(size), 0.f);
}

inline void GradientPart::add(const GradientSource source, int part, int parts) {
  const Bags& bags = source.bags;
  const Keys& keys = bags.keys;
  const int dim = dim_;
  size_t bag = 0, weighed = SIZE_MAX;
  float weight = 0;
  for (size_t first = 0; first < keys.size; first += kBlock) {
    // Short passes over a block: its cache misses overlap, and no branch depends on the keys.
    const size_t size = std::min(kBlock, keys.size - first);
    uint64_t hashes[kBlock];
    const float* gradients[kBlock];
    uint32_t ids[kBlock], positions[kBlock];
    size_t bag_of[kBlock], chosen = 0;
    for (size_t k = 0; k < size; ++k) hashes[k] = mix(keys.bits[first + k]);
    for (size_t k = 0; k < size; ++k) {
      const Mark mark = keys.mark(first + k);
      const uint64_t hash = hashes[chosen] = mark == kKey ? hashes[k] : mix(0);
      ids[chosen] = uint32_t(first + k);
      chosen += (unsigned(shard_of(hash) * parts) / kShards == unsigned(part)) & (mark != kPadding);
    }
    for (size_t k = 0; k < chosen; ++k) {
      if (!bags.offsets) bag = ids[k];
      while (bags.begin(bag + 1) <= ids[k]) ++bag;
      gradients[k] = bags.row(bag_of[k] = bag);
    }
    place(keys, ids, hashes, gradients, chosen, positions);
    float* const rows = rows_.get();
    uint32_t* const counts = counts_.data();
    for (size_t k = 0; k < chosen; ++k) {
      if (weighed != bag_of[k]) weight = source.scale * bags.weight(weighed = bag_of[k]);
      counts[positions[k]] += source.counts ? source.counts[ids[k]] : source.counted;
      float* sum = rows + size_t(positions[k]) * dim;
      const float *gradient = gradients[k], scale = weight;
      each(dim, [=](int j) { sum[j] += scale * gradient[j]; });
    }
  }
}

// Merged gradients may wait for a later op, by which time the batch's strings are gone.
void GradientPart::own_text() {
  size_t bytes = 0;
  for (size_t i = 0; i < size_; ++i) bytes += text_[i].size();
  arena_.resize(bytes);
  char* next = arena_.data();
  for (size_t i = 0; i < size_; ++i) {
    const std::string_view copy(next, text_[i].size());
    next = std::copy(text_[i].begin(), text_[i].end(), next);
    text_[i] = copy;
  }
}

}  // namespace martlet
