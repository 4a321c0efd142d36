// A pool of threads for the ops: TensorFlow's C API does not lend its own.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace martlet {

int thread_count();
void set_thread_count(int count);

struct Job;

// Hands task(0) to task(count - 1) to the pool, and returns at once. `work` is the number of ids,
// or the like: a small job is done on the spot, and gives null.
std::shared_ptr<Job> start(size_t count, size_t work, std::function<void(size_t)> task);

// Takes on the tasks that no thread has begun, waits for the rest, and rethrows the first exception.
// Any number of threads may call it.
void finish(Job& job);

inline void parallel_for(size_t count, size_t work, std::function<void(size_t)> task) {
  if (const auto job = start(count, work, std::move(task))) finish(*job);
}

}  // namespace martlet
