// Tables that are shared out among workers: the messages that carry keys, rows and gradients.
//
// A lookup is ask, answer, read. The gradients go by send, receive. Between the calls, each worker
// gets its message from every other. A message has one section for each table, in order.
// The messages that a call returns last until the next call on that thread.
#pragma once

#include <vector>

#include "table/lookup.h"
#include "table/update.h"

namespace martlet {

using Message = std::vector<uint64_t>;

// The messages from all workers, one after the other.
struct Mail {
  const uint64_t* words;
  size_t size;
};

// For each worker, the distinct keys of the lookups that it holds.
const std::vector<Message>& ask(const std::vector<Table*>& tables, const std::vector<Lookup>& lookups, int workers);
// For each worker, the rows of those of its keys that are here.
const std::vector<Message>& answer(const std::vector<Table*>& tables, Mail asked, int workers);
// Runs the lookups on the rows that came back.
std::vector<KeyCounts> read(const std::vector<Table*>& tables, std::vector<Lookup> lookups, Mail answers, int workers);

// For each worker, the merged gradients of its keys. If any is not finite, all workers get a NaN.
const std::vector<Message>& send(const std::vector<TableGradients>& batch, int workers);
// Stages the gradients and returns their tickets. For each table with `min_count`, `defaults` gets
// the sum of the gradients of keys without a row, and then the number of those keys.
std::vector<int> receive(const std::vector<Table*>& tables, Mail gradients, int workers, std::vector<float>& defaults);

}  // namespace martlet
