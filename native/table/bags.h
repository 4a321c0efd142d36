// One feature of a batch: its keys, and how they are pooled into rows of a matrix.
#pragma once

#include <cmath>
#include <cstdint>

#include "table/keys.h"

namespace martlet {

enum Combiner : int32_t { kSum, kMean, kSqrtN };

struct Bags {
  Keys keys;
  size_t count = 0;                  // rows of the matrix
  const int64_t* offsets = nullptr;  // count + 1 of them; without them each key is its own bag
  Combiner combiner = kSum;
  float* matrix = nullptr;           // the lookup's output, or its gradient
  size_t stride = 0;

  size_t begin(size_t bag) const { return offsets ? size_t(offsets[bag]) : bag; }
  float* row(size_t bag) const { return matrix + bag * stride; }

  float weight(size_t bag) const {
    if (combiner == kSum) return 1;
    size_t size = begin(bag + 1) - begin(bag);
    if (keys.marks)
      for (size_t i = begin(bag); i < begin(bag + 1); ++i) size -= keys.mark(i) == kPadding;
    if (size == 0) return 1;
    return 1 / (combiner == kMean ? float(size) : std::sqrt(float(size)));
  }
};

}  // namespace martlet
