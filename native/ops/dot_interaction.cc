// DLRM's pairwise dot products and their gradient. Stock ops need a batch of tiny matrix products,
// two transposes and a gather for this, which takes about as long as all the rest of the model.
#include <algorithm>
#include <cstring>

#include "ops/kernel.h"
#include "runtime/simd.h"
#include "runtime/threads.h"

namespace martlet {
namespace {

constexpr int kLanes = 16, kRows = 4;
constexpr int64_t kSamplesPerTask = 64, kMostFeatures = 4096;

int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }

// A zeroed matrix with room for whole blocks of rows and lanes.
struct Matrix {
  Matrix(int rows, int columns) : stride(round_up(columns, kLanes)), values(size_t(round_up(rows, kRows)) * stride + kLanes) {}
  float* operator[](int row) { return values.data() + size_t(row) * stride; }
  int stride;
  std::vector<float> values;
};

// out = left x right. With `upper`, blocks wholly below the diagonal are skipped.
inline void multiply(Matrix& left, Matrix& right, Matrix& out, int rows, int depth, bool upper) {
  for (int i = 0; i < rows; i += kRows) {
    for (int j = upper ? i / kLanes * kLanes : 0; j < out.stride; j += kLanes) {
      float sums[kRows][kLanes] = {};
      for (int k = 0; k < depth; ++k) {
        const float* lanes = right[k] + j;
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const float factor = left[i + r][k];
#pragma omp simd
          for (int lane = 0; lane < kLanes; ++lane) sums[r][lane] += factor * lanes[lane];
        }
      }
      for (int r = 0; r < kRows; ++r) std::memcpy(out[i + r] + j, sums[r], sizeof sums[r]);
    }
  }
}

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
inline Four* at(Matrix& matrix, int row, int column) { return reinterpret_cast<Four*>(matrix[row] + column); }

// In blocks of 4 x 4, which every CPU's vector registers can turn.
inline void transpose(Matrix& in, Matrix& out, int rows, int columns) {
  for (int i = 0; i < rows; i += 4) {
    for (int j = 0; j < columns; j += 4) {
      const Four a = *at(in, i, j), b = *at(in, i + 1, j), c = *at(in, i + 2, j), d = *at(in, i + 3, j);
      const Four low = {a[0], b[0], a[1], b[1]}, high = {a[2], b[2], a[3], b[3]};
      const Four next_low = {c[0], d[0], c[1], d[1]}, next_high = {c[2], d[2], c[3], d[3]};
      *at(out, j, i) = Four{low[0], low[1], next_low[0], next_low[1]};
      *at(out, j + 1, i) = Four{low[2], low[3], next_low[2], next_low[3]};
      *at(out, j + 2, i) = Four{high[0], high[1], next_high[0], next_high[1]};
      *at(out, j + 3, i) = Four{high[2], high[3], next_high[2], next_high[3]};
    }
  }
}

// The inputs, read as one (batch, features, dim) tensor.
class Stack {
 public:
  Stack(Call& call, size_t count) : parts(call.inputs(count)) {
    for (const Tensor& part : parts) {
      require(part.rank() == 2 || part.rank() == 3, "expected (batch, dim) or (batch, features, dim)");
      const int64_t width = part.dim(part.rank() - 1), count = part.rank() == 3 ? part.dim(1) : 1;
      if (counts_.empty()) batch = part.dim(0), dim = int(width);
      require(part.dim(0) == batch && width == dim && width <= 1 << 16, "the features differ in rows or width");
      require(count <= kMostFeatures - features, "at most 4096 features can interact");
      counts_.push_back(int(count));
      features += int(count);
      data.push_back(part.data<float>());
    }
    require(features > 0, "there are no features");
  }

  // Calls visit(feature, its vector in `buffers`) for one sample.
  template <class Visit>
  void visit(const std::vector<float*>& buffers, int64_t sample, Visit visit) const {
    for (int p = 0, feature = 0; p < int(counts_.size()); ++p)
      for (int f = 0; f < counts_[p]; ++f) visit(feature++, buffers[p] + (sample * counts_[p] + f) * dim);
  }

  void load(int64_t sample, Matrix& x) const {
    visit(data, sample, [&](int f, const float* in) { each(dim, [=, out = x[f]](int d) { out[d] = in[d]; }); });
  }

  template <class Samples>
  void in_parallel(Samples samples) const {
    parallel_for((batch + kSamplesPerTask - 1) / kSamplesPerTask, batch * features, [&](size_t task) {
      const int64_t first = task * kSamplesPerTask;
      vectorized([&] { samples(first, std::min(first + kSamplesPerTask, batch)); });
    });
  }

  std::vector<Tensor> parts;
  std::vector<float*> data;
  int64_t batch = 0;
  int features = 0, dim = 0;

 private:
  std::vector<int> counts_;
};

struct Interaction {
  size_t part_count;
  bool keep_first;
  int gap;  // from the diagonal to the first column that is kept

  explicit Interaction(Attributes& attributes)
      : part_count(attributes.integer("part_count")),
        keep_first(attributes.integer("keep_first")),
        gap(!attributes.integer("self_interaction")) {}

  int64_t width(const Stack& stack) const {
    const int64_t longest = stack.features - gap;
    return (keep_first ? stack.dim : 0) + longest * (longest + 1) / 2;
  }

  static Signature signature() {
    return {{"parts: part_count * float"}, {}, {"part_count: int >= 1", "keep_first: int", "self_interaction: int"}};
  }
};

struct ForwardOp : Interaction {
  using Interaction::Interaction;

  void run(Call& call) const {
    const Stack stack(call, part_count);
    const int features = stack.features, dim = stack.dim;
    float* output = call.output<float>(0, {stack.batch, width(stack)});
    stack.in_parallel([&](int64_t first, int64_t end) {
      Matrix x(features, dim), transposed(dim, features), dots(features, features);
      std::vector<float> packed(width(stack) + kLanes);
      float* out = output + first * width(stack);
      for (int64_t sample = first; sample < end; ++sample) {
        stack.load(sample, x);
        transpose(x, transposed, features, dim);
        multiply(x, transposed, dots, features, dim, true);
        if (keep_first) out = std::copy_n(x[0], dim, out);
        float* next = packed.data();
        for (int f = 0; f < features; ++f) {  // Whole vectors, each overwriting the last one's excess.
          const int count = features - f - gap;
          for (int done = 0; done < count; done += kLanes)
            std::memcpy(next + done, dots[f] + f + gap + done, kLanes * sizeof(float));
          next += count;
        }
        out = std::copy(packed.data(), next, out);
      }
    });
  }
};

struct BackwardOp : Interaction {
  using Interaction::Interaction;

  void run(Call& call) const {
    const Stack stack(call, part_count);
    const int features = stack.features, dim = stack.dim;
    const Tensor upstream = call.input();
    require(int64_t(upstream.size()) == stack.batch * width(stack), "the gradient has the wrong size");
    std::vector<float*> outputs;
    for (const Tensor& part : stack.parts) {
      std::vector<int64_t> shape;
      for (int axis = 0; axis < part.rank(); ++axis) shape.push_back(part.dim(axis));
      outputs.push_back(call.output<float>(int(outputs.size()), shape));
    }
    const float* gradients = upstream.data<float>();
    stack.in_parallel([&](int64_t first, int64_t end) {
      Matrix x(features, dim), pairs(features, features), result(features, dim);
      for (int64_t sample = first; sample < end; ++sample) {
        const float *kept = gradients + sample * width(stack), *in = kept + (keep_first ? dim : 0);
        stack.load(sample, x);
        for (int f = 0; f < features; ++f) {
          if (!gap) pairs[f][f] = 2 * *in++;
          for (int g = f + 1; g < features; ++g) pairs[f][g] = pairs[g][f] = *in++;
        }
        multiply(pairs, x, result, features, features, false);
        if (keep_first) each(dim, [=, sum = result[0]](int d) { sum[d] += kept[d]; });
        stack.visit(outputs, sample,
                    [&](int f, float* out) { each(dim, [=, sum = result[f]](int d) { out[d] = sum[d]; }); });
      }
    });
  }
};

const bool registered[] __attribute__((used)) = {
    register_op<ForwardOp>("MartletDotInteraction", false, {Interaction::signature(), {{}, {"dots: float"}, {}}}),
    register_op<BackwardOp>("MartletDotInteractionGrad", false,
                            {Interaction::signature(), {{"upstream: float"}, {"gradients: part_count * float"}, {}}}),
};

}  // namespace
}  // namespace martlet
