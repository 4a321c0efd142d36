// The optimizers, with Keras's formulas, as rules for updating one record.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "runtime/simd.h"

namespace martlet {

// An optimizer together with the slots that it keeps. embeddings/optimizers.py lists the same.
enum Algorithm : int32_t {
  kSgd,
  kMomentum,
  kAdagrad,
  kAdam,
  kAmsgrad,
  kRmsprop,
  kRmspropMomentum,
  kRmspropCentered,
  kRmspropCenteredMomentum,
  kFtrl,
  kRowwiseAdagrad,
  kAlgorithms
};

inline int slot_floats(int32_t algorithm, int dim) {
  constexpr int kSlots[kAlgorithms] = {0, 1, 1, 2, 3, 1, 2, 2, 3, 2, 1};
  return kSlots[algorithm] * (algorithm == kRowwiseAdagrad ? 1 : dim);
}

// All floats, because it reaches the update op as a list of them. A limit of 0 is no limit.
struct Rule {
  float algorithm, weight_decay, clip_norm, clip_value, global_clip_norm;
  float epsilon, initial_accumulator, momentum, nesterov;
  float mean_rate, square_rate;  // 1 - beta_1, and 1 - beta_2 or 1 - rho
  float power, l1, l2, l2_shrinkage, beta;
};

// One step of a rule, with what is the same for all rows worked out once.
class Step {
 public:
  Step(const Rule& rule, float rate, float gradient_scale, int64_t number)
      : rule_(rule), algorithm_(int32_t(rule.algorithm)), rate_(rate), scale_(gradient_scale) {
    if (algorithm_ != kAdam && algorithm_ != kAmsgrad) return;
    const auto warmed = [&](double average_rate) { return 1 - std::pow(1 - average_rate, double(number)); };
    adam_rate_ = float(rate * std::sqrt(warmed(rule.square_rate)) / warmed(rule.mean_rate));
  }

  // `w` is the row, and `a` its first slot. The gradient is clipped in place.
  void apply(float* w, float* a, float* g, int dim) const {
    const Rule r = rule_;
    const float rate = rate_, scale = scale_, alpha = adam_rate_;
    float *b = a + dim, *c = b + dim;
    if (scale != 1) each(dim, [=](int i) { g[i] *= scale; });
    if (r.clip_value > 0) each(dim, [=](int i) { g[i] = clamp(g[i], r.clip_value); });
    if (r.weight_decay != 0) each(dim, [=](int i) { w[i] -= w[i] * r.weight_decay * rate; });
    switch (algorithm_) {
      case kSgd:
        return each(dim, [=](int i) { w[i] -= g[i] * rate; });
      case kMomentum:
        each(dim, [=](int i) { a[i] = a[i] * r.momentum - g[i] * rate; });
        if (r.nesterov != 0) return each(dim, [=](int i) { w[i] += a[i] * r.momentum - g[i] * rate; });
        return each(dim, [=](int i) { w[i] += a[i]; });
      case kAdagrad:
        return each(dim, [=](int i) {
          a[i] += g[i] * g[i];
          w[i] -= rate * g[i] / std::sqrt(a[i] + r.epsilon);
        });
      case kRowwiseAdagrad: {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int i = 0; i < dim; ++i) squares += g[i] * g[i];
        const float row_rate = rate / std::sqrt((*a += squares / dim) + r.epsilon);
        return each(dim, [=](int i) { w[i] -= row_rate * g[i]; });
      }
      case kAdam:
      case kAmsgrad:
        each(dim, [=](int i) {
          a[i] += (g[i] - a[i]) * r.mean_rate;
          b[i] += (g[i] * g[i] - b[i]) * r.square_rate;
        });
        if (algorithm_ == kAmsgrad) {
          each(dim, [=](int i) { c[i] = c[i] > b[i] ? c[i] : b[i]; });
          b = c;
        }
        return each(dim, [=](int i) { w[i] -= a[i] * alpha / (std::sqrt(b[i]) + r.epsilon); });
      case kFtrl:
        if (rate == 0) return;  // Its formula divides by the rate, and warm-up schedules start at 0.
        if (r.power == -0.5f) return ftrl(w, a, g, dim, [](float x) { return std::sqrt(x); });
        return ftrl(w, a, g, dim, [=](float x) { return std::pow(x, -r.power); });
      default:
        return rmsprop(w, a, g, dim);
    }
  }

 private:
  static float clamp(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

  void rmsprop(float* w, float* square, float* g, int dim) const {
    const Rule r = rule_;
    const float rate = rate_;
    const bool has_momentum = algorithm_ == kRmspropMomentum || algorithm_ == kRmspropCenteredMomentum;
    float *velocity = square + dim, *mean = velocity + (has_momentum ? dim : 0);
    each(dim, [=](int i) { square[i] += (g[i] * g[i] - square[i]) * r.square_rate; });
    if (algorithm_ >= kRmspropCentered) {
      each(dim, [=](int i) {
        mean[i] += (g[i] - mean[i]) * r.square_rate;
        const float variance = square[i] - mean[i] * mean[i];  // Rounding can take it below zero.
        g[i] *= rate / std::sqrt((variance > 0 ? variance : 0) + r.epsilon);
      });
    } else {
      each(dim, [=](int i) { g[i] *= rate / std::sqrt(square[i] + r.epsilon); });
    }
    if (has_momentum) each(dim, [=](int i) { g[i] = velocity[i] = r.momentum * velocity[i] + g[i]; });
    each(dim, [=](int i) { w[i] -= g[i]; });
  }

  template <class Root>
  void ftrl(float* w, float* accumulator, const float* g, int dim, Root root) const {
    const Rule r = rule_;
    const float rate = rate_, l2 = r.l2 + r.beta / (2 * rate);
    float* linear = accumulator + dim;
    each(dim, [=](int i) {
      const float before = root(accumulator[i]), after = root(accumulator[i] += g[i] * g[i]);
      linear[i] += g[i] + 2 * r.l2_shrinkage * w[i] - (after - before) / rate * w[i];
      const float quadratic = after / rate + 2 * l2;  // 0 until the first gradient, if it starts at 0
      w[i] = quadratic > 0 ? (clamp(linear[i], r.l1) - linear[i]) / quadratic : w[i];
    });
  }

  Rule rule_;
  int32_t algorithm_;
  float rate_, scale_, adam_rate_ = 0;
};

}  // namespace martlet
