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

template <class Word>
inline uint64_t word_at(const char* text) {
  Word word;
  std::memcpy(&word, text, sizeof word);
  return word;
}

// The last eight bytes or, of a shorter text, all of them: with the size, they tell it from any other.
inline uint64_t last_word(std::string_view text) {
  const char* data = text.data();
  const size_t size = text.size();
  if (size >= 8) return word_at<uint64_t>(data + size - 8);
  if (size >= 4) return word_at<uint32_t>(data) << 32 | word_at<uint32_t>(data + size - 4);
  return size ? uint8_t(data[0]) << 16 | uint8_t(data[size / 2]) << 8 | uint8_t(data[size - 1]) : 0;
}

inline uint64_t text_bits(std::string_view text) {
  uint64_t bits = (text.size() + 1) * 0x9E3779B97F4A7C15;
  for (size_t at = 0; at + 8 < text.size(); at += 8) bits = mix(bits ^ word_at<uint64_t>(text.data() + at));
  return mix(bits ^ last_word(text));
}

// Keys are short, and a call of memcmp would cost more than comparing them.
inline bool same_text(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  uint64_t difference = last_word(a) ^ last_word(b);
  for (size_t at = 0; at + 8 < a.size(); at += 8)
    difference |= word_at<uint64_t>(a.data() + at) ^ word_at<uint64_t>(b.data() + at);
  return difference == 0;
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
