// Locks on several tables at once.
#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "table/table.h"

namespace martlet {

// Always taken in the order of the tables' addresses, so that two ops cannot deadlock.
template <template <class> class Lock>
std::vector<Lock<TableMutex>> lock_all(std::vector<const Table*> tables) {
  std::sort(tables.begin(), tables.end());
  tables.erase(std::unique(tables.begin(), tables.end()), tables.end());
  std::vector<Lock<TableMutex>> locks;
  locks.reserve(tables.size());
  for (const Table* table : tables) locks.emplace_back(table->mutex);
  return locks;
}

}  // namespace martlet
