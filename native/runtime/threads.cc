#include "runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace martlet {

struct Job {
  std::function<void(size_t)> task;
  size_t count;
  std::fenv_t rounding;  // Shared, so that a result does not depend on which thread computed it.
  std::atomic<size_t> taken{0}, from_front{0}, from_end{0}, done{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;

  // Callers start at the front and helpers at the end, so that from op to op a thread tends to
  // meet the same tables and rows, which are still in its cache.
  void work(bool is_caller) {
    if (taken >= count) return;
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&rounding);
    for (; taken++ < count; ++done) {
      try {
        task(is_caller ? from_front++ : count - ++from_end);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
    }
    std::fesetenv(&own);
  }
};

namespace {

constexpr size_t kWorkPerThread = 2048;
constexpr std::chrono::microseconds kPatience(200);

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
      // An op's stages follow each other closely, and waking from sleep takes longer than the gap.
      const auto deadline = std::chrono::steady_clock::now() + kPatience;
      while (places_ == 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return places_ > 0; });
      --places_;
      std::shared_ptr<Job> job = job_;
      lock.unlock();
      job->work(false);
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::shared_ptr<Job> job_;
  std::atomic<int> places_{0};
  int started_ = 0;
};

std::atomic<int> threads{1};

}  // namespace

int thread_count() { return threads; }
void set_thread_count(int count) { threads = std::max(count, 1); }

std::shared_ptr<Job> start(size_t count, size_t work, std::function<void(size_t)> task) {
  const size_t width = std::min({count, work / kWorkPerThread, size_t(thread_count())});
  if (width < 2) {
    for (size_t i = 0; i < count; ++i) task(i);
    return nullptr;
  }
  static Pool* pool = new Pool;  // Never destroyed: its threads outlive static destructors.
  auto job = std::make_shared<Job>();
  job->task = std::move(task);
  job->count = count;
  std::fegetenv(&job->rounding);
  pool->offer(job, int(width) - 1);
  return job;
}

void finish(Job& job) {
  job.work(true);
  while (job.done < job.count) std::this_thread::yield();
  if (job.failed) std::rethrow_exception(job.error);
}

}  // namespace martlet
