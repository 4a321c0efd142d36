// What a step does beyond its updates, in a table with limits: admitting keys, and evicting them.
#pragma once

#include <mutex>
#include <vector>

#include "table/table.h"

namespace martlet {

class Upkeep {
 public:
  // Takes the keys that have not been seen `min_count` times out of the claims on the table's
  // scratch gradients, and points them at the default record. It changes nothing in the table.
  Upkeep(Table& table, std::vector<Table::Claim*> claims);

  // After the updates: trains the default row, counts the keys that wait, and evicts.
  void finish(const Step& step);

 private:
  struct Admitted {
    const Table::Claim* claim;
    uint32_t position, earlier_count, waiting_number;
  };

  void screen(GradientPart& gradients, Table::Claim& claim);
  void add_to_default(const float* gradient);
  void count_waiting();
  Keys waiting_keys() const { return {waiting_bits_.size(), waiting_bits_.data()}; }

  Table& table_;
  std::vector<Table::Claim*> claims_;
  std::unique_lock<TableMutex> waiting_lock_;
  std::vector<float> default_gradient_;  // empty if no key read the default row
  std::vector<Admitted> admitted_;
  std::vector<uint64_t> waiting_bits_;
  std::vector<uint32_t> waiting_counts_;
  Table::Claim waiting_claim_;
};

}  // namespace martlet
