// The inputs that the table ops share: any number of features, each with its table and its place
// in one of several matrices. embeddings/ops.py writes what is read here.
#pragma once

#include "ops/kernel.h"
#include "table/lookup.h"
#include "table/update.h"

namespace martlet {

struct FeatureSpec {
  int64_t table, matrix;
  int64_t combiner;  // negative without offsets
  int64_t has_marks, fresh_rows, learns, counted;
  int64_t check_sign;  // the ids' signedness is not the table's, so their top bit must be clear
};

struct FeatureLayout {
  explicit FeatureLayout(Attributes& attributes);
  static Signature signature();

  std::vector<int64_t> handles;
  std::vector<FeatureSpec> specs;
  std::vector<std::string> names;
  size_t id_count, offset_count, mark_count, matrix_count;
};

// One batch of those features, checked.
class Features {
 public:
  Features(const FeatureLayout& layout, Call& call);

  std::vector<int64_t> shape(size_t matrix) const { return {rows_[matrix], widths_[matrix]}; }
  void attach(size_t matrix, float* data);
  std::vector<Lookup> lookups() const;

  std::vector<std::shared_ptr<Table>> tables;
  std::vector<Bags> bags;

 private:
  void read(size_t feature, const Tensor* offsets, const Tensor* marks);

  const FeatureLayout& layout_;
  std::vector<Tensor> ids_, offsets_, marks_;
  std::vector<TextKeys> strings_;
  std::vector<int64_t> rows_, widths_;
};

// The features' gradients, by table.
struct GradientInputs {
  Features features;
  std::vector<Tensor> matrices;
  std::vector<TableGradients> batch;

  GradientInputs(const FeatureLayout& layout, Call& call)
      : features(layout, call), matrices(call.inputs(layout.matrix_count)) {
    const float scale = call.input().scalar<float>();
    for (size_t m = 0; m < matrices.size(); ++m) {
      const std::vector<int64_t> shape = features.shape(m);
      require(int64_t(matrices[m].size()) == shape[0] * shape[1], "a gradient has the wrong size");
      features.attach(m, matrices[m].data<float>());
    }
    for (const auto& table : features.tables) batch.push_back({table.get(), {}});
    for (size_t f = 0; f < layout.specs.size(); ++f)
      if (const FeatureSpec& spec = layout.specs[f]; spec.learns)
        batch[spec.table].sources.push_back({features.bags[f], scale, spec.counted != 0});
  }

  static Signature signature() { return {{"gradients: matrix_count * float", "scale: float"}, {}, {}}; }
};

// The first output: a one-hot row for each table.
inline void write_tickets(Call& call, const std::vector<int>& tickets) {
  float* one_hot = call.output<float>(0, {int64_t(tickets.size()), kTickets});
  std::fill_n(one_hot, tickets.size() * kTickets, 0.f);
  for (size_t t = 0; t < tickets.size(); ++t) one_hot[t * kTickets + tickets[t]] = 1;
}

}  // namespace martlet
