// DLRM's pairwise dot products and their gradient. Stock ops need a batch of tiny matrix products,
// two transposes and a gather for this, which takes about as long as all the rest of the model.
#include <algorithm>

#include "ops/kernel.h"
#include "ops/small_matrices.h"
#include "runtime/simd.h"
#include "runtime/threads.h"

namespace martlet {
namespace {

constexpr int64_t kSamplesPerTask = 64, kMostFeatures = 4096;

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

  int kept(const Stack& stack) const { return keep_first ? stack.dim : 0; }
  int64_t width(const Stack& stack) const {
    const int64_t longest = stack.features - gap;
    return kept(stack) + longest * (longest + 1) / 2;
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
      for (int64_t sample = first; sample < end; ++sample) {
        float* out = output + sample * width(stack);
        stack.load(sample, x);
        transpose(x, transposed, features, dim);
        multiply_upper(x, transposed, dots, features, dim);
        each(kept(stack), [=, row = x[0]](int d) { out[d] = row[d]; });
        pack_upper(dots, features, gap, out + kept(stack), (end - sample) * width(stack) - kept(stack));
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
      Matrix x(features, dim), pairs(features, features + kLanes), result(features, dim);
      for (int64_t sample = first; sample < end; ++sample) {
        const float* in = gradients + sample * width(stack);
        stack.load(sample, x);
        unpack_upper(in + kept(stack), (end - sample) * width(stack) - kept(stack), features, gap, pairs);
        multiply_symmetric(pairs, x, result, features);
        each(kept(stack), [=, sum = result[0]](int d) { sum[d] += in[d]; });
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
