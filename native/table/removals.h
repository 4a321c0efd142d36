// The keys that a table has lost since its last save, for the next delta.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace martlet {

// A key that came after the save needs no entry, so this never outgrows the table that was saved.
class Removals {
 public:
  uint32_t since = 0;          // the table's clock at the save, or 0 if there was none
  std::vector<uint64_t> keys;  // as in Columns
  std::string text;

  void restart(uint32_t clock, uint32_t end, const std::vector<uint32_t>& unused) {
    std::vector<bool> saved(end, true);
    for (uint32_t number : unused) saved[number] = false;
    *this = {};
    saved_ = std::move(saved);
    since = clock;
  }

  void note(uint32_t number, uint64_t bits, const std::string_view* key) {
    if (number >= saved_.size() || !saved_[number]) return;
    if (keys.size() == keys.capacity()) keys.reserve(2 * keys.size() + 16);
    if (key) text += *key;
    keys.push_back(key ? text.size() : bits);
    saved_[number] = false;
  }

  size_t bytes() const { return saved_.size() / 8 + keys.size() * sizeof(uint64_t) + text.size(); }

 private:
  std::vector<bool> saved_;  // by record: whether it still holds the key that it held at the save
};

}  // namespace martlet
