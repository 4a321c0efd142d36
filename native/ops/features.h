// The inputs that the table ops share: any number of features, each with its table and its place
// in one of several matrices. embeddings/ops.py writes what is read here.
#pragma once

#include "ops/kernel.h"
#include "table/table.h"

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

  std::vector<std::shared_ptr<Table>> tables;
  std::vector<Bags> bags;

 private:
  void read(size_t feature, const Tensor* offsets, const Tensor* marks);

  const FeatureLayout& layout_;
  std::vector<Tensor> ids_, offsets_, marks_;
  std::vector<TextKeys> strings_;
  std::vector<int64_t> rows_, widths_;
};

}  // namespace martlet
