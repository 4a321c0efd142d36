#include "table/gradients.h"

#include <stdexcept>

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
  size_ = 0;
  size_t places = 16;
  while (places < 2 * most) places *= 2;
  places_.assign(places, 0);
  bits_.resize(most);
  marks_.resize(most);
  counts_.resize(most);
  text_.resize(has_text ? most : 0);
  if (row_capacity_ < most * dim_) {  // Left uninitialized: only the distinct keys touch it.
    rows_.reset(new float[most * dim_]);
    row_capacity_ = most * dim_;
  }
}

inline uint32_t GradientPart::place(const Keys& keys, size_t i, bool& is_new) {
  const Mark mark = keys.mark(i);
  const uint64_t bits = mark == kKey ? keys.bits[i] : 0;
  const size_t mask = places_.size() - 1;
  size_t at = mix(bits) & mask;
  for (; places_[at]; at = (at + 1) & mask) {
    const uint32_t known = places_[at] - 1;
    if (bits_[known] == bits && marks_[known] == mark &&
        (!keys.text || mark != kKey || text_[known] == keys.text[i]))
      return known;
  }
  is_new = true;
  bits_[size_] = bits;
  marks_[size_] = mark;
  counts_[size_] = 0;
  if (!text_.empty()) text_[size_] = keys.text ? keys.text[i] : std::string_view();
  places_[at] = uint32_t(++size_);
  return uint32_t(size_ - 1);
}

inline void GradientPart::add(const GradientSource& source, int part, int parts) {
  const Bags& bags = source.bags;
  const Keys& keys = bags.keys;
  constexpr size_t kBlock = 64;
  size_t bag = 0, weighed = SIZE_MAX;
  float weight = 0;
  for (size_t first = 0; first < keys.size; first += kBlock) {
    // Choosing this part's keys first keeps an unpredictable branch out of the main loop.
    size_t ids[kBlock], bag_of[kBlock], chosen = 0;
    for (size_t i = first; i < std::min(first + kBlock, keys.size); ++i) {
      if (!bags.offsets) bag = i;
      while (bags.begin(bag + 1) <= i) ++bag;
      const Mark mark = keys.mark(i);
      const int owner = parts > 1 && mark == kKey ? shard_of(mix(keys.bits[i])) * parts / kShards : 0;
      ids[chosen] = i;
      bag_of[chosen] = bag;
      chosen += (owner == part) & (mark != kPadding);
    }
    for (size_t k = 0; k < chosen; ++k) __builtin_prefetch(bags.row(bag_of[k]));
    for (size_t k = 0; k < chosen; ++k) {
      if (weighed != bag_of[k]) weight = source.scale * bags.weight(weighed = bag_of[k]);
      bool is_new = false;
      const uint32_t at = place(keys, ids[k], is_new);
      counts_[at] += source.counts ? source.counts[ids[k]] : source.counted;
      float* sum = row(at);
      const float *gradient = bags.row(bag_of[k]), scale = weight;
      if (is_new)
        each(dim_, [=](int j) { sum[j] = scale * gradient[j]; });
      else
        each(dim_, [=](int j) { sum[j] += scale * gradient[j]; });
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
