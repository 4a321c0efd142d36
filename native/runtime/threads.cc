#include "runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace martlet {
namespace {

constexpr size_t kWorkPerThread = 2048;

struct Job {
  const std::function<void(size_t)>* task;
  size_t count;
  std::fenv_t rounding;  // Shared, so that a result does not depend on which thread computed it.
  std::atomic<size_t> next{0}, done{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;

  void work() {
    for (size_t i; (i = next++) < count; ++done) {
      try {
        (*task)(i);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
    }
  }
};

class Pool {
 public:
  void offer(const std::shared_ptr<Job>& job, int helpers) {
    {
      std::lock_guard lock(mutex_);
      try {
        for (; started_ < helpers; ++started_) std::thread([this] { serve(); }).detach();
      } catch (const std::system_error&) {
        // No more threads to be had: the caller does their share.
      }
      job_ = job;
      places_ = helpers;
    }
    for (int i = 0; i < helpers; ++i) wake_.notify_one();
  }

 private:
  [[noreturn]] void serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return places_ > 0; });
      --places_;
      std::shared_ptr<Job> job = job_;
      lock.unlock();
      std::fesetenv(&job->rounding);
      job->work();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::shared_ptr<Job> job_;
  int places_ = 0, started_ = 0;
};

std::atomic<int> threads{1};

}  // namespace

int thread_count() { return threads; }
void set_thread_count(int count) { threads = std::max(count, 1); }

void parallel_for(size_t count, size_t work, const std::function<void(size_t)>& task) {
  const size_t width = std::min({count, work / kWorkPerThread, size_t(thread_count())});
  if (width < 2) {
    for (size_t i = 0; i < count; ++i) task(i);
    return;
  }
  static Pool* pool = new Pool;  // Never destroyed: its threads outlive static destructors.
  auto job = std::make_shared<Job>();
  job->task = &task;
  job->count = count;
  std::fegetenv(&job->rounding);
  pool->offer(job, int(width) - 1);
  job->work();
  while (job->done < count) std::this_thread::yield();
  if (job->failed) std::rethrow_exception(job->error);
}

}  // namespace martlet
