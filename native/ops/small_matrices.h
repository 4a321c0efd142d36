// Products of matrices that fit in the first cache, in blocks that fit in the vector registers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace martlet {

constexpr int kLanes = 16, kMostHeight = 7;

// A zeroed, aligned matrix with room for whole blocks of rows and lanes.
class Matrix {
 public:
  Matrix(int rows, int columns)
      : lines((columns + kLanes - 1) / kLanes), values_(size_t(rows + kMostHeight) * lines) {}
  float* operator[](int row) { return reinterpret_cast<float*>(values_.data() + size_t(row) * lines); }

  const int lines;  // of kLanes floats, in a row

 private:
  struct alignas(64) Line {
    float lanes[kLanes];
  };
  std::vector<Line> values_;
};

// A block of a product. Each sum waits for its own last addition, so there are many of them.
template <int kHeight>
struct Sums {
  float values[kHeight][kLanes] = {};

  // To each row r, adds left[r * down + k * along] times row k of `right`, for each k below `count`.
  void add(const float* left, size_t down, size_t along, const float* right, size_t stride, int count) {
    for (int k = 0; k < count; ++k, left += along, right += stride) {
#pragma GCC unroll 8
      for (int r = 0; r < kHeight; ++r) {
        const float factor = left[r * down];
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane) values[r][lane] += factor * right[lane];
      }
    }
  }

  void store(float* out, size_t stride) const {
#pragma GCC unroll 8
    for (int r = 0; r < kHeight; ++r)
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) out[r * stride + lane] = values[r][lane];
  }
};

// out = left x right, but for the blocks that lie wholly below the diagonal.
inline void multiply_upper(Matrix& left, Matrix& right, Matrix& out, int rows, int depth) {
  constexpr int kHeight = 4;  // Taller blocks would waste more below the diagonal than they gain.
  for (int i = 0; i < rows; i += kHeight) {
    for (int j = i / kLanes * kLanes; j < rows; j += kLanes) {
      Sums<kHeight> sums;
      sums.add(left[i], left.lines * kLanes, 1, right[0] + j, right.lines * kLanes, depth);
      sums.store(out[i] + j, out.lines * kLanes);
    }
  }
}

// out = (upper + its transpose) x right, where `upper` is zero below the diagonal.
inline void multiply_symmetric(Matrix& upper, Matrix& right, Matrix& out, int rows) {
  constexpr int kHeight = kMostHeight;
  const size_t across = upper.lines * kLanes, stride = right.lines * kLanes;
  for (int i = 0; i < rows; i += kHeight) {
    for (size_t j = 0; j < stride; j += kLanes) {
      Sums<kHeight> sums;
      sums.add(upper[0] + i, 1, across, right[0] + j, stride, std::min(i + kHeight, rows));
      sums.add(upper[i] + i, across, 1, right[i] + j, stride, rows - i);
      sums.store(out[i] + j, stride);
    }
  }
}

// In whole vectors, which may run past `count`, if there is `room` for that.
inline void copy_run(const float* from, float* to, int count, int64_t room) {
  if (room < count + kLanes) return void(std::copy_n(from, count, to));
  for (int done = 0; done < count; done += kLanes) std::memcpy(to + done, from + done, kLanes * sizeof(float));
}

// Row by row, what lies `gap` or more to the right of the diagonal. `out` has `room` floats to write on.
inline void pack_upper(Matrix& square, int rows, int gap, float* out, int64_t room) {
  for (int f = 0, count = rows - gap; count > 0; out += count, room -= count--, ++f)
    copy_run(square[f] + f + gap, out, count, room);
}

// The reverse. Rows need kLanes spare columns, and `in` has `room` floats to read.
inline void unpack_upper(const float* in, int64_t room, int rows, int gap, Matrix& square) {
  for (int f = 0, count = rows - gap; count > 0; in += count, room -= count--, ++f)
    copy_run(in, square[f] + f + gap, count, room);
}

// In blocks of 4 x 4, which every CPU's vector registers can turn.
inline void transpose(Matrix& in, Matrix& out, int rows, int columns) {
  typedef float Four __attribute__((vector_size(16), may_alias));
  const size_t down = in.lines * kLanes / 4, across = out.lines * kLanes / 4;
  const Four* const first = reinterpret_cast<Four*>(in[0]);
  Four* const first_out = reinterpret_cast<Four*>(out[0]);
  for (int i = 0; i < rows; i += 4) {
    for (int j = 0; j < columns; j += 4) {
      const Four* from = first + i * down + j / 4;
      Four* to = first_out + j * across + i / 4;
      const Four a = from[0], b = from[down], c = from[2 * down], d = from[3 * down];
      const Four low = {a[0], b[0], a[1], b[1]}, high = {a[2], b[2], a[3], b[3]};
      const Four next_low = {c[0], d[0], c[1], d[1]}, next_high = {c[2], d[2], c[3], d[3]};
      to[0] = Four{low[0], low[1], next_low[0], next_low[1]};
      to[across] = Four{low[2], low[3], next_low[2], next_low[3]};
      to[2 * across] = Four{high[0], high[1], next_high[0], next_high[1]};
      to[3 * across] = Four{high[2], high[3], next_high[2], next_high[3]};
    }
  }
}

}  // namespace martlet
