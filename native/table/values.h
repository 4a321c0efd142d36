// Rows stored in 16 bits. They are read, and trained, as floats.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "runtime/simd.h"
#include "table/keys.h"

namespace martlet {

// embeddings/columns.py lists the same.
enum ValueType : int32_t { kFloat32, kBfloat16, kFloat16, kValueTypes };

// Halves share their memory with the floats of a record.
using Half = uint16_t __attribute__((may_alias));

template <class To, class From>
inline To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline void widen(int32_t type, const Half* stored, float* row, int dim) {
  if (type == kBfloat16) return each(dim, [=](int i) { row[i] = same_bits<float>(uint32_t(stored[i]) << 16); });
  each(dim, [=](int i) {
    const int32_t size = stored[i] & 0x7FFF;
    const float value = size < 0x400 ? float(size) * 0x1p-24f : same_bits<float>((size << 13) + (112 << 23));
    row[i] = stored[i] & 0x8000 ? -value : value;
  });
}

// Adds `noise(i)`, which is 16 bits below the last place, and cuts off. No value becomes infinite.
template <class Noise>
inline void narrow(int32_t type, const float* row, Half* stored, int dim, Noise noise) {
  if (type == kBfloat16)
    return each(dim, [=](int i) {
      const uint32_t bits = same_bits<uint32_t>(row[i]), size = ((bits & 0x7FFFFFFF) + noise(i)) >> 16;
      stored[i] = uint16_t((bits >> 16 & 0x8000) | (size < 0x7F7F ? size : 0x7F7F));
    });
  each(dim, [=](int i) {
    const float size = std::fabs(row[i]) < 65504.f ? std::fabs(row[i]) : 65504.f;
    const uint32_t normal = (same_bits<uint32_t>(size) - (112 << 23) + (noise(i) >> 3)) >> 13;
    const uint32_t tiny = (uint32_t(int32_t((size < 0x1p-14f ? size : 0) * 0x1p40f)) + noise(i)) >> 16;
    stored[i] = uint16_t((same_bits<uint32_t>(row[i]) >> 16 & 0x8000) | (size < 0x1p-14f ? tiny : normal));
  });
}

inline void round_nearest(int32_t type, const float* row, Half* stored, int dim) {
  narrow(type, row, stored, dim, [](int) { return 0x8000u; });
}

// Up or down by chance, and right on average, so that updates below the last place still add up.
inline void round_randomly(int32_t type, const float* row, Half* stored, int dim, uint64_t seed) {
  const uint32_t start = uint32_t(mix(seed));
  narrow(type, row, stored, dim, [=](int i) {
    const uint32_t x = start + uint32_t(i) * 0x9E3779B9u;
    return (x ^ x >> 15) * 0x85EBCA6Bu >> 16;
  });
}

}  // namespace martlet
