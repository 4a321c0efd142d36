// Training: merge gradients by key, check them, clip them, and apply one update to each key.
#pragma once

#include <vector>

#include "table/table.h"

namespace martlet {

// An optimizer at one step. Its tables and dense weights share a global norm.
struct Optimizer {
  Rule rule;
  float rate;
  float other_squares;  // of gradients outside these tables; not finite calls the step off
  float squares = 0;    // out: of the tables' merged gradients, before clipping
};

struct TableGradients {
  Table* table;  // each table at most once in a call
  std::vector<GradientSource> sources;
  int optimizer = 0;
  bool decays = true;
  const float* tickets = nullptr;  // kTickets weights on the table's staged gradients
  bool merged = false;             // one staged gradient is all there is, so it is applied as it stands
};

// Without `apply` the gradients only accumulate. Returns false, and changes no row, if anything
// is not finite.
bool update(std::vector<TableGradients> batch, std::vector<Optimizer>& optimizers, bool apply);

// Keeps the merged gradients in their tables for a later update, and returns each one's ticket.
std::vector<int> stage(const std::vector<TableGradients>& batch);

}  // namespace martlet
