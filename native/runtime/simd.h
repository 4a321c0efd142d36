// Vector instructions, chosen at run time so that one build runs on every CPU of its family.
#pragma once

namespace martlet {

// Each wrapper inlines all of `work`, which compiles it once more for that instruction set.
#if defined(__x86_64__)
template <class Work>
__attribute__((target("avx512f,avx512dq,avx512vl,avx512bw,avx2,fma"), flatten)) void with_avx512(Work& work) {
  work();
}

template <class Work>
__attribute__((target("avx2,fma"), flatten)) void with_avx2(Work& work) {
  work();
}
#endif

template <class Work>
void vectorized(Work work) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw"))
    return with_avx512(work);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return with_avx2(work);
#endif
  work();
}

template <int kLanes, class Element>
inline void each_lane(int first, Element& element) {
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) element(first + lane);
}

// Calls element(i) for each i below `width`, in blocks that compile to single vector instructions.
template <class Element>
inline void each(int width, Element element) {
  int i = 0;
  for (; i + 16 <= width; i += 16) each_lane<16>(i, element);
  if (i == width) return;
  if (i + 8 <= width) each_lane<8>(i, element), i += 8;
  for (; i < width; ++i) element(i);
}

}  // namespace martlet
