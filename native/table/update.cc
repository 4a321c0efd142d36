#include "table/update.h"

#include <stdexcept>

#include "runtime/threads.h"
#include "table/locks.h"
#include "table/upkeep.h"

namespace martlet {
namespace {

constexpr size_t kKeysPerPart = 4096;

// One thread's share of one table.
struct Task {
  const TableGradients* job;
  int part;
  Table::Claim claim;

  Table& table() const { return *job->table; }
  GradientPart& gradients() const { return table().scratch[part]; }
};

// All that writing a share's records takes. It may run after the op has returned.
struct Write {
  Table* table;
  GradientPart* gradients;
  Table::Claim* claim;
  Step step;
};

size_t key_count(const TableGradients& job) {
  size_t keys = 0;
  for (const GradientSource& source : job.sources) keys += source.bags.keys.size;
  return keys;
}

auto lock_tables(const std::vector<TableGradients>& batch) {
  std::vector<const Table*> tables;
  for (const TableGradients& job : batch) tables.push_back(job.table);
  auto locks = lock_all<std::unique_lock>(std::move(tables));
  if (locks.size() != batch.size()) throw std::invalid_argument("a table is listed twice");
  return locks;
}

// Merges each table's sources into its scratch space. `work` becomes the number of keys.
std::vector<Task> merge(const std::vector<TableGradients>& batch, size_t& work, bool claim) {
  work = 0;
  for (const TableGradients& job : batch) work += key_count(job);
  std::vector<Task> tasks;
  for (const TableGradients& job : batch) {
    for (const GradientSource& source : job.sources) job.table->check(source.bags.keys);
    // A table is split only if it has more than one thread's share of the keys.
    const size_t keys = key_count(job), share = std::max(work / thread_count(), kKeysPerPart);
    int parts = 1;
    while (parts < kShards && keys / parts > share + 1) parts *= 2;
    if (!job.merged) job.table->scratch.resize(parts);
    for (int part = 0; part < int(job.table->scratch.size()); ++part) tasks.push_back({&job, part, {}});
  }
  parallel_for(tasks.size(), work, [&](size_t t) {
    Task& task = tasks[t];
    if (!task.job->merged)
      task.gradients().merge(task.job->sources, task.table().dim(), task.part, int(task.table().scratch.size()));
    if (claim) task.table().claim(task.gradients().keys(), task.claim);
  });
  return tasks;
}

// Takes the gradients that the job's tickets name out of the table, oldest first.
void redeem(TableGradients& job, std::vector<Gradients>& redeemed) {
  if (std::count(job.tickets, job.tickets + kTickets, 0.f) == 0 && std::isfinite(job.tickets[0]))
    throw std::length_error("a table can be called at most " + std::to_string(kTickets - 1) + " times a step");
  const bool alone = job.sources.empty() && std::count(job.tickets, job.tickets + kTickets, 0.f) == kTickets - 1;
  for (int age = 0; age < kTickets; ++age) {
    const int ticket = (job.table->next_ticket + age) % kTickets;
    if (job.tickets[ticket] == 0) continue;
    redeemed.push_back(std::exchange(job.table->staged[ticket], {}));
    for (const GradientPart& part : redeemed.back()) job.sources.push_back(part.as_source(job.tickets[ticket]));
    job.merged = alone && job.tickets[ticket] == 1 && !redeemed.back().empty();
    if (job.merged) job.table->scratch = std::move(redeemed.back());
  }
}

double squares(const Table& table) {
  double sum = 0;
  for (const GradientPart& part : table.scratch) {
    sum += part.squares();
    // Among workers the default row's gradient is the sum of those of waiting keys, which count already.
    const Bags bags = part.as_source(1).bags;
    for (size_t i = 0; table.waiting && table.settings().workers > 1 && i < part.size(); ++i)
      for (int j = 0; bags.keys.mark(i) == kDefault && j < table.dim(); ++j) sum -= bags.row(i)[j] * bags.row(i)[j];
  }
  return sum < 0 ? 0 : sum;
}

float clip_factor(const Optimizer& optimizer, const Table& table) {
  const auto factor = [](double limit, double squares) { return float(limit / std::max(limit, std::sqrt(squares))); };
  const Rule& rule = optimizer.rule;
  if (rule.clip_norm > 0) return factor(rule.clip_norm, squares(table));
  if (rule.global_clip_norm > 0)
    return factor(rule.global_clip_norm, double(optimizer.squares) + optimizer.other_squares);
  return 1;
}

inline void train_rows(const Write& write) {
  Table& table = *write.table;
  GradientPart& gradients = *write.gradients;
  const std::vector<uint32_t>& numbers = write.claim->numbers;
  const Settings settings = table.settings();
  const size_t bytes = table.stride();
  for (size_t i = 0; i < numbers.size(); ++i) {
    const char* ahead = reinterpret_cast<char*>(table.record(numbers[std::min(i + 20, numbers.size() - 1)]));
    for (size_t at = 0; at < std::min<size_t>(bytes + 63, 512); at += 64) __builtin_prefetch(ahead + at, 1);
    if (settings.min_count > 1 && numbers[i] == kDefaultRecord) continue;  // Upkeep trains it once, for all.
    Record* record = table.record(numbers[i]);
    table.train(record, write.step, gradients.row(i), write.claim->spare.data());
    Counters& counters = record->counters;
    counters.changed = settings.clock;
    if (gradients.count(i) == 0) continue;
    counters.count += std::min(gradients.count(i), UINT32_MAX - counters.count);
    counters.seen = uint32_t(settings.step);
  }
}

void apply_all(std::vector<Task> all, const std::vector<Optimizer>& optimizers, size_t work) {
  const auto kept = std::make_shared<std::vector<Task>>(std::move(all));
  std::vector<Task>& tasks = *kept;
  std::vector<Write> writes;
  writes.reserve(tasks.size());
  // All that can fail comes first, for every table, so that a step is applied whole or not at all.
  std::vector<Table::Claim*> claims;
  std::vector<std::pair<const Task*, Upkeep>> upkeeps;
  for (Task& task : tasks) {
    claims.push_back(&task.claim);
    if (claims.size() < task.table().scratch.size()) continue;
    const Rule& rule = optimizers[task.job->optimizer].rule;
    task.table().use_algorithm(int32_t(rule.algorithm), rule.initial_accumulator);
    if (task.table().has_limits()) upkeeps.emplace_back(&task, Upkeep(task.table(), claims));
    task.table().reserve(claims);
    claims.clear();
  }
  for (Task& task : tasks) {
    task.table().allocate(task.gradients().keys(), task.claim);
    if (task.part != 0) continue;
    task.table().begin_change();
    task.table().count_step();
    task.table().pending.clear();
  }
  const auto step_of = [&](const Task& task) {
    const Optimizer& optimizer = optimizers[task.job->optimizer];
    Rule rule = optimizer.rule;
    if (!task.job->decays) rule.weight_decay = 0;
    return Step(rule, optimizer.rate, clip_factor(optimizer, task.table()), task.table().settings().slot_step);
  };
  for (Task& task : tasks) writes.push_back({&task.table(), &task.gradients(), &task.claim, step_of(task)});
  const auto writing = start(tasks.size(), work, [kept, writes = std::move(writes)](size_t t) {
    const Write& write = writes[t];
    write.table->create(write.gradients->keys(), *write.claim, /*fill=*/true);
    vectorized([&] { train_rows(write); });
  });
  if (upkeeps.empty()) {  // What follows an update, in Python or on dense weights, leaves cores idle.
    for (const Task& task : tasks) task.table().mutex.leave(writing);
    return;
  }
  if (writing) finish(*writing);
  parallel_for(upkeeps.size(), work, [&](size_t t) { upkeeps[t].second.finish(step_of(*upkeeps[t].first)); });
}

}  // namespace

bool update(std::vector<TableGradients> batch, std::vector<Optimizer>& optimizers, bool apply) {
  const auto locks = lock_tables(batch);
  std::vector<Gradients> redeemed;
  for (TableGradients& job : batch) {
    std::vector<GradientSource> earlier;
    for (const GradientPart& part : job.table->pending) earlier.push_back(part.as_source(1));
    job.sources.insert(job.sources.begin(), earlier.begin(), earlier.end());
    if (job.tickets) redeem(job, redeemed);
  }
  size_t work;
  std::vector<Task> tasks = merge(batch, work, /*claim=*/apply);

  for (const TableGradients& job : batch) optimizers[job.optimizer].squares += float(squares(*job.table));
  for (const Optimizer& optimizer : optimizers)
    if (!std::isfinite(optimizer.squares + optimizer.other_squares + optimizer.rate)) return false;

  if (apply)
    apply_all(std::move(tasks), optimizers, work);
  else
    for (const TableGradients& job : batch) std::swap(job.table->pending, job.table->scratch);
  return true;
}

std::vector<int> stage(const std::vector<TableGradients>& batch) {
  const auto locks = lock_tables(batch);
  size_t work;
  merge(batch, work, /*claim=*/false);
  std::vector<int> tickets;
  for (const TableGradients& job : batch) {
    Table& table = *job.table;
    tickets.push_back(std::exchange(table.next_ticket, (table.next_ticket + 1) % kTickets));
    table.staged[tickets.back()] = std::exchange(table.scratch, {});
  }
  return tickets;
}

}  // namespace martlet
