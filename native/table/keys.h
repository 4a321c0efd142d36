// Keys, and the hashes that place them. New rows are drawn from these hashes, so they never change.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace martlet {

// What stands at a position of a batch, beside or instead of a key.
enum Mark : uint8_t { kKey = 0, kMissing = 1, kDefault = 2, kPadding = 3 };

// A bijection that spreads every input bit over the output (the SplitMix64 finalizer).
inline uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

inline uint64_t text_bits(std::string_view text) {
  uint64_t bits = mix(text.size() + 1);
  for (size_t at = 0; at < text.size(); at += 8) {
    uint64_t word = 0;
    if (at + 8 <= text.size())
      std::memcpy(&word, text.data() + at, 8);
    else
      for (size_t i = at; i < text.size(); ++i) word |= uint64_t(uint8_t(text[i])) << 8 * (i - at);
    bits = mix(bits ^ word);
  }
  return bits;
}

// A table's index is split by hash, so that threads can fill it together and it grows piecewise.
constexpr int kShards = 8;
inline int shard_of(uint64_t hash) { return int(hash >> 61); }

// The worker that holds a key. It takes other bits of the hash than the index does.
inline int owner_of(uint64_t bits, int workers) { return int((mix(bits) >> 32 & 0x1FFFFFFF) * workers >> 29); }

// A view of keys. For strings, `bits` holds text_bits() and `text` settles collisions.
struct Keys {
  size_t size = 0;
  const uint64_t* bits = nullptr;
  const std::string_view* text = nullptr;
  const uint8_t* marks = nullptr;

  Mark mark(size_t i) const { return marks ? Mark(std::min<uint8_t>(marks[i], kPadding)) : kKey; }
};

// The arrays behind a view of strings that are stored elsewhere.
struct TextKeys {
  std::vector<uint64_t> bits;
  std::vector<std::string_view> text;

  void add(std::string_view key) {
    bits.push_back(text_bits(key));
    text.push_back(key);
  }
};

}  // namespace martlet
