// Where records live. They never move, and are addressed by number.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "runtime/memory.h"

namespace martlet {

#pragma pack(push, 4)
struct Counters {
  uint32_t count;    // sightings in training; it saturates
  uint32_t seen;     // the table's step at the last sighting
  uint32_t changed;  // the table's clock at the last change; 0 in a record that is not in use
};

// The row follows at once, then the optimizer's slots, then a string key's Text.
struct Record {
  uint64_t bits;
  Counters counters;

  bool live() const { return counters.changed != 0; }
  float* row() { return reinterpret_cast<float*>(this + 1); }
};

// A string key. A short one lies in the record, which saves an allocation and a cache miss.
struct Text {
  static constexpr size_t kShort = 24;

  uint32_t size;
  union {
    char letters[kShort];
    char* elsewhere;  // owned by the table
  };

  static size_t bytes_elsewhere(size_t size) { return size > kShort ? size : 0; }
  std::string_view view() const { return {size > kShort ? elsewhere : letters, size}; }
  void clear() {
    if (size > kShort) delete[] elsewhere;
    size = 0;
  }
};
#pragma pack(pop)

// Records 0 and 1 belong to no key.
constexpr uint32_t kDefaultRecord = 0, kMissingRecord = 1, kFirstKeyRecord = 2;

// Each block is twice the size of the one before; pages past the last record are never touched.
class Records {
 public:
  explicit Records(size_t stride) : stride_(stride) {}

  size_t stride() const { return stride_; }

  Record* operator[](uint32_t number) const {
    const uint64_t shifted = uint64_t(number) + kFirstBlock;
    const int top = 63 - __builtin_clzll(shifted);
    char* block = blocks_[top - kFirstBlockLog].as<char>();
    return reinterpret_cast<Record*>(block + (shifted - (uint64_t(1) << top)) * stride_);
  }

  void reserve(uint64_t count) {
    if (count > kMost) throw std::length_error("a table holds at most " + std::to_string(kMost) + " keys");
    for (; (kFirstBlock << used_) - kFirstBlock < count; ++used_)
      blocks_[used_] = Memory((kFirstBlock << used_) * stride_);
  }

 private:
  static constexpr int kFirstBlockLog = 4;
  static constexpr uint64_t kFirstBlock = 1 << kFirstBlockLog, kMost = 4'000'000'000;

  std::array<Memory, 32 - kFirstBlockLog> blocks_;
  size_t stride_;
  int used_ = 0;
};

}  // namespace martlet
