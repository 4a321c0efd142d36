// Handles to tables. Graphs hold handles, never pointers, so a stale one is an error and no crash.
#pragma once

#include <cstdint>
#include <memory>

#include "table/table.h"

namespace martlet {

int64_t add_table(std::shared_ptr<Table> table);
std::shared_ptr<Table> get_table(int64_t handle);
void drop_table(int64_t handle);
// Loading fills a table of its own and then swaps, so that a failure leaves the live one alone.
void swap_tables(int64_t first, int64_t second);

}  // namespace martlet
