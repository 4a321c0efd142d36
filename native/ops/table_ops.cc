// The ops on tables: look up, stage gradients, update, and read the step.
#include <mutex>

#include "ops/features.h"
#include "table/lookup.h"
#include "table/registry.h"
#include "table/update.h"

namespace martlet {
namespace {

struct LookupOp {
  FeatureLayout layout;
  explicit LookupOp(Attributes& attributes) : layout(attributes) {}

  void run(Call& call) const {
    Features features(layout, call);
    for (size_t m = 0; m < layout.matrix_count; ++m) features.attach(m, call.output<float>(m, features.shape(m)));
    const std::vector<Lookup> lookups = features.lookups();
    int64_t* out = call.output<int64_t>(layout.matrix_count, {int64_t(lookups.size()), 2});
    for (const KeyCounts& counts : lookup(lookups)) *out++ = counts.unknown, *out++ = counts.all;
  }
};

struct StageOp {
  FeatureLayout layout;
  explicit StageOp(Attributes& attributes) : layout(attributes) {}

  void run(Call& call) const {
    write_tickets(call, stage(GradientInputs(layout, call).batch));
  }
};

struct UpdateOp {
  struct Target {
    int64_t optimizer;  // negative for a frozen table
    int64_t decays, has_tickets;
  };

  FeatureLayout layout;
  std::vector<Rule> rules;
  std::vector<Target> targets;
  size_t ticket_count;

  explicit UpdateOp(Attributes& attributes)
      : layout(attributes),
        rules(attributes.list<Rule, float>("rules")),
        targets(attributes.list<Target>("targets")),
        ticket_count(attributes.integer("ticket_count")) {
    size_t with_tickets = 0;
    for (const Target& target : targets) {
      require(target.optimizer < int64_t(rules.size()), "an optimizer is out of range");
      with_tickets += target.has_tickets != 0;
    }
    for (const Rule& rule : rules) require(rule.algorithm >= 0 && rule.algorithm < float(kAlgorithms), "unknown optimizer");
    require(targets.size() == layout.handles.size() && with_tickets == ticket_count &&
                int64_t(rules.size()) == attributes.integer("rule_count"),
            "the optimizers do not match the inputs");
  }

  void run(Call& call) const {
    GradientInputs inputs(layout, call);
    const auto tickets = call.inputs(ticket_count);
    const auto rates = call.inputs(rules.size());
    const auto other_squares = call.inputs(rules.size());
    const bool apply = call.input().scalar<bool>();

    std::vector<Optimizer> optimizers;
    for (size_t r = 0; r < rules.size(); ++r)
      optimizers.push_back({rules[r], rates[r].scalar<float>(), other_squares[r].scalar<float>()});
    const Tensor* next = tickets.data();
    for (size_t t = 0; t < targets.size(); ++t) {
      inputs.batch[t].optimizer = int(targets[t].optimizer);
      inputs.batch[t].decays = targets[t].decays;
      if (!targets[t].has_tickets) continue;
      require(next->size() == kTickets, "tickets have the wrong size");
      inputs.batch[t].tickets = next++->data<float>();
    }
    const auto frozen = [](const TableGradients& job) { return job.optimizer < 0; };
    inputs.batch.erase(std::remove_if(inputs.batch.begin(), inputs.batch.end(), frozen), inputs.batch.end());
    bool* finite = call.output<bool>(0, {});
    float* squares = call.output<float>(1, {int64_t(rules.size())});
    *finite = update(std::move(inputs.batch), optimizers, apply);
    for (const Optimizer& optimizer : optimizers) *squares++ = optimizer.squares;
  }
};

struct StepOp {
  int64_t handle;
  explicit StepOp(Attributes& attributes) : handle(attributes.integer("table")) {}

  void run(Call& call) const {
    const auto table = get_table(handle);
    std::shared_lock lock(table->mutex);
    *call.output<int64_t>(0, {}) = table->settings().step;
  }
};

const bool registered[] __attribute__((used)) = {
    register_op<LookupOp>("MartletLookup", true, {FeatureLayout::signature(), {{}, {"rows: matrix_count * float", "key_counts: int64"}, {}}}),
    register_op<StageOp>("MartletStage", true,
                         {FeatureLayout::signature(), GradientInputs::signature(), {{}, {"tickets: float"}, {}}}),
    register_op<UpdateOp>(
        "MartletUpdate", true,
        {FeatureLayout::signature(),
         GradientInputs::signature(),
         {{"tickets: ticket_count * float", "rates: rule_count * float", "other_squares: rule_count * float",
           "apply_now: bool"},
          {"finite: bool", "squares: float"},
          {"ticket_count: int >= 0", "rule_count: int >= 1", "rules: list(float)", "targets: list(int)"}}}),
    register_op<StepOp>("MartletStep", true, {{{}, {"step: int64"}, {"table: int"}}}),
};

}  // namespace
}  // namespace martlet
