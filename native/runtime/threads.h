// A pool of threads for the ops: TensorFlow's C API does not lend its own.
#pragma once

#include <cstddef>
#include <functional>

namespace martlet {

int thread_count();
void set_thread_count(int count);

// Runs task(0) to task(count - 1) and rethrows the first exception. The caller works too, so it
// never waits for a thread to wake. `work` is the number of ids, or the like: small jobs stay on
// the calling thread.
void parallel_for(size_t count, size_t work, const std::function<void(size_t)>& task);

}  // namespace martlet
