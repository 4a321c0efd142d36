// Gradients merged by key: each key once, with the sum of its gradients in batch order.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "table/bags.h"

namespace martlet {

struct GradientSource {
  Bags bags;
  float scale = 1;
  bool counted = true;               // false for sampled keys, which are not sightings
  const uint32_t* counts = nullptr;  // sightings of each key, if not one
};

// The keys of some of the index's shards. Buffers keep their size from step to step.
class GradientPart {
 public:
  // Merges the keys whose shard falls to part `part` of `parts`.
  void merge(const std::vector<GradientSource>& sources, int dim, int part, int parts);

  size_t size() const { return size_; }
  Keys keys() const { return {size_, bits_.data(), text_.empty() ? nullptr : text_.data(), marks_.data()}; }
  float* row(size_t i) { return rows_.get() + i * dim_; }
  uint32_t count(size_t i) const { return counts_[i]; }
  double squares() const { return squares_; }
  GradientSource as_source(float scale) const;

 private:
  static constexpr size_t kBlock = 128;
  struct AlignedDelete {
    void operator()(float* rows) const { operator delete[](rows, std::align_val_t(64)); }
  };

  void reset(size_t most, bool has_text);
  void reindex(size_t expected);
  void place(const Keys& keys, const uint32_t* ids, const uint64_t* hashes, const float* const* gradients,
             size_t count, uint32_t* positions);
  void add(GradientSource source, int part, int parts);
  void own_text();

  int dim_ = 0;
  size_t size_ = 0, row_capacity_ = 0;
  double squares_ = 0;
  std::vector<uint64_t> bits_;
  std::vector<std::string_view> text_;
  std::vector<uint8_t> marks_;
  std::vector<uint32_t> counts_, places_;
  std::vector<char> arena_;
  std::unique_ptr<float[], AlignedDelete> rows_;
};

using Gradients = std::vector<GradientPart>;

}  // namespace martlet
