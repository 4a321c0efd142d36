#include "table/upkeep.h"

#include <unordered_set>

namespace martlet {

Upkeep::Upkeep(Table& table, std::vector<Table::Claim*> claims) : table_(table), claims_(std::move(claims)) {
  if (!table.waiting) return;
  waiting_lock_ = std::unique_lock(table.waiting->mutex);
  for (size_t part = 0; part < claims_.size(); ++part) screen(table.scratch[part], *claims_[part]);
  table.waiting->claim(waiting_keys(), waiting_claim_);
  table.waiting->reserve({&waiting_claim_});
}

void Upkeep::add_to_default(const float* gradient) {
  default_gradient_.resize(table_.dim());
  float* sum = default_gradient_.data();
  each(table_.dim(), [=](int j) { sum[j] += gradient[j]; });
}

void Upkeep::screen(GradientPart& gradients, Table::Claim& claim) {
  const Keys keys = gradients.keys();
  const Table& waiting = *table_.waiting;
  for (size_t i = 0; i < keys.size; ++i)
    if (keys.mark(i) == kDefault) add_to_default(gradients.row(i));

  std::vector<uint64_t> bits;
  for (uint32_t i : claim.fresh) bits.push_back(keys.bits[i]);
  std::vector<uint32_t> numbers(bits.size());
  waiting.find({bits.size(), bits.data()}, 0, bits.size(), numbers.data());
  std::unordered_set<uint64_t> hashes;  // Strings wait under their hash, which two of them may share.

  size_t kept = 0;
  for (size_t k = 0; k < claim.fresh.size(); ++k) {
    const uint32_t i = claim.fresh[k];
    if (keys.mark(i) == kKey) {
      // The key read the default row, so that is what its gradient is for. Workers sum it among them.
      if (table_.settings().workers <= 1) add_to_default(gradients.row(i));
      std::fill_n(gradients.row(i), table_.dim(), 0.f);
      const bool counted = gradients.count(i) && (!keys.text || hashes.insert(bits[k]).second);
      const uint32_t earlier = numbers[k] == kAbsent ? 0 : waiting.record(numbers[k])->counters.count;
      const uint64_t count = uint64_t(earlier) + gradients.count(i);
      if (!counted || count < uint64_t(table_.settings().min_count)) {
        if (counted) waiting_bits_.push_back(bits[k]), waiting_counts_.push_back(uint32_t(count));
        claim.numbers[i] = kDefaultRecord;
        --claim.per_shard[shard_of(mix(bits[k]))];
        continue;
      }
      admitted_.push_back({&claim, i, earlier, numbers[k]});
    }
    if (keys.text) std::swap(claim.text[kept], claim.text[k]);
    claim.fresh[kept++] = i;
  }
  claim.fresh.resize(kept);
}

void Upkeep::count_waiting() {
  Table& waiting = *table_.waiting;
  waiting.follow(table_.settings());
  waiting.allocate(waiting_keys(), waiting_claim_);
  waiting.create(waiting_keys(), waiting_claim_, /*fill=*/false);
  for (size_t i = 0; i < waiting_counts_.size(); ++i)
    waiting.record(waiting_claim_.numbers[i])->counters = {waiting_counts_[i], uint32_t(table_.settings().step),
                                                           table_.settings().clock};
  waiting.enqueue(waiting_claim_);
  for (const Admitted& key : admitted_) {
    uint32_t& count = table_.record(key.claim->numbers[key.position])->counters.count;
    count += std::min(key.earlier_count, UINT32_MAX - count);
    if (key.waiting_number != kAbsent) waiting.erase(key.waiting_number);
  }
  waiting.evict(waiting_bits_.size());
}

void Upkeep::finish(const Step& step) {
  if (!default_gradient_.empty()) {
    std::vector<float> spare(table_.dim());
    table_.train(table_.record(kDefaultRecord), step, default_gradient_.data(), spare.data());
    table_.record(kDefaultRecord)->counters.changed = table_.settings().clock;
  }
  if (table_.waiting) count_waiting();
  size_t keys = 0;
  for (const Table::Claim* claim : claims_) table_.enqueue(*claim), keys += claim->numbers.size();
  table_.evict(keys);
}

}  // namespace martlet
