// The ops on tables that are shared out among workers. embeddings/sharded.py runs them, with an
// all-to-all between each and the next.
#include "ops/features.h"
#include "table/exchange.h"
#include "table/registry.h"

namespace martlet {
namespace {

using Tables = std::vector<std::shared_ptr<Table>>;

std::vector<Table*> pointers(const Tables& tables) {
  std::vector<Table*> plain;
  for (const auto& table : tables) plain.push_back(table.get());
  return plain;
}

Tables open(const std::vector<int64_t>& handles) {
  Tables tables;
  for (int64_t handle : handles) tables.push_back(get_table(handle));
  return tables;
}

Mail mail_in(const Tensor& tensor) { return {tensor.data<uint64_t>(), tensor.size()}; }

void post(Call& call, const std::vector<Message>& messages) {
  int64_t *sizes = call.output<int64_t>(1, {int64_t(messages.size())}), total = 0;
  for (const Message& message : messages) total += *sizes++ = int64_t(message.size());
  require(total <= INT32_MAX, "a step sends at most 16 GB");
  int64_t* words = call.output<int64_t>(0, {total});
  for (const Message& message : messages) words = std::copy(message.begin(), message.end(), words);
}

struct OnFeatures {
  FeatureLayout layout;
  int workers;
  explicit OnFeatures(Attributes& attributes) : layout(attributes), workers(int(attributes.integer("workers"))) {}
};

struct OnTables {
  std::vector<int64_t> handles;
  int workers;
  explicit OnTables(Attributes& attributes)
      : handles(attributes.list<int64_t>("tables")), workers(int(attributes.integer("workers"))) {}
};

struct AskOp : OnFeatures {
  using OnFeatures::OnFeatures;
  void run(Call& call) const {
    const Features features(layout, call);
    post(call, ask(pointers(features.tables), features.lookups(), workers));
  }
};

struct AnswerOp : OnTables {
  using OnTables::OnTables;
  void run(Call& call) const {
    const Tensor asked = call.input();
    post(call, answer(pointers(open(handles)), mail_in(asked), workers));
  }
};

struct ReadOp : OnFeatures {
  using OnFeatures::OnFeatures;
  void run(Call& call) const {
    Features features(layout, call);
    const Tensor answers = call.input();
    for (size_t m = 0; m < layout.matrix_count; ++m) features.attach(m, call.output<float>(m, features.shape(m)));
    int64_t* out = call.output<int64_t>(layout.matrix_count, {int64_t(layout.specs.size()), 2});
    for (const KeyCounts& counts : read(pointers(features.tables), features.lookups(), mail_in(answers), workers))
      *out++ = counts.unknown, *out++ = counts.all;
  }
};

struct SendOp : OnFeatures {
  using OnFeatures::OnFeatures;
  void run(Call& call) const {
    GradientInputs inputs(layout, call);
    for (TableGradients& job : inputs.batch)  // An idle worker's batch is only a stand-in.
      if (!job.sources.empty() && job.sources[0].scale == 0) job.sources.clear();
    post(call, send(inputs.batch, workers));
  }
};

struct ReceiveOp : OnTables {
  using OnTables::OnTables;
  void run(Call& call) const {
    const Tensor gradients = call.input();
    std::vector<float> defaults;
    write_tickets(call, receive(pointers(open(handles)), mail_in(gradients), workers, defaults));
    std::copy(defaults.begin(), defaults.end(), call.output<float>(1, {int64_t(defaults.size())}));
  }
};

const Signature kWorkers{{}, {}, {"workers: int >= 1"}}, kTables{{}, {}, {"tables: list(int)"}};
const Signature kMail{{"mail: int64"}, {}, {}}, kPost{{}, {"messages: int64", "sizes: int64"}, {}};

const bool registered[] __attribute__((used)) = {
    register_op<AskOp>("MartletAsk", true, {FeatureLayout::signature(), kWorkers, kPost}),
    register_op<AnswerOp>("MartletAnswer", true, {kTables, kWorkers, kMail, kPost}),
    register_op<ReadOp>("MartletRead", true,
                        {FeatureLayout::signature(), kWorkers, kMail, {{}, {"rows: matrix_count * float", "key_counts: int64"}, {}}}),
    register_op<SendOp>("MartletSend", true, {FeatureLayout::signature(), GradientInputs::signature(), kWorkers, kPost}),
    register_op<ReceiveOp>("MartletReceive", true, {kTables, kWorkers, kMail, {{}, {"tickets: float", "defaults: float"}, {}}}),
};

}  // namespace
}  // namespace martlet
