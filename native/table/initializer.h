// A new key's row, as a pure function of the table's seed and the key.
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/simd.h"
#include "table/keys.h"

namespace martlet {

struct Initializer {
  enum Kind : int32_t { kUniform, kNormal, kTruncatedNormal };

  int32_t kind;
  float center, spread;  // the middle and half-width of a uniform law, or the mean and deviation

  void draw(uint64_t seed, uint64_t bits, float* row, int dim) const {
    const uint64_t stream = mix(mix(seed + kStride) ^ bits);
    if (kind == kUniform) {
      const float middle = center, half = spread;
      each(dim, [=](int i) { row[i] = std::fma(unit(mix(stream + (i + 1) * kStride)), half, middle); });
      return;
    }
    uint64_t state = stream;
    for (int i = 0; i < dim;) {  // Box-Muller, drawing again past two deviations if truncated
      const uint64_t random = mix(state += kStride);
      const float radius = std::sqrt(-2 * std::log(std::fabs(unit(random))));
      const float normal = radius * std::cos(3.14159265f * unit(random << 32));
      if (kind == kNormal || std::fabs(normal) <= 2) row[i++] = std::fma(normal, spread, center);
    }
  }

 private:
  static constexpr uint64_t kStride = 0x9E3779B97F4A7C15;

  // In (-1, 1), and never 0.
  static float unit(uint64_t random) { return float(int32_t(random >> 32) >> 7 | 1) * 0x1p-24f; }
};

}  // namespace martlet
