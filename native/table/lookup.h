// Reading rows. A lookup never changes a table, and any number may run at once.
#pragma once

#include <vector>

#include "table/table.h"

namespace martlet {

struct Lookup {
  const Table* table;
  Bags bags;
  bool fresh_rows;  // a new key reads its initial row, and otherwise the default row
};

struct KeyCounts {
  int64_t unknown, all;  // neither counts padding or missing ids
};

std::vector<KeyCounts> lookup(const std::vector<Lookup>& lookups);

// Zeros for a key that has no record.
void read_counters(const Table& table, const Keys& keys, Counters* counters);

}  // namespace martlet
