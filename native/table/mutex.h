// A table's lock. The last stage of an update may outlast its op: whoever locks next sees it through.
#pragma once

#include <memory>
#include <shared_mutex>

#include "runtime/threads.h"

namespace martlet {

class TableMutex {
 public:
  void lock() {
    mutex_.lock();
    if (unfinished_) finish(*unfinished_);
    unfinished_.reset();
  }
  void lock_shared() {
    mutex_.lock_shared();
    if (unfinished_) finish(*unfinished_);
  }
  void unlock() { mutex_.unlock(); }
  void unlock_shared() { mutex_.unlock_shared(); }

  // For the holder of the exclusive lock. The job's tasks must not throw.
  void leave(std::shared_ptr<Job> job) { unfinished_ = std::move(job); }

 private:
  std::shared_mutex mutex_;
  std::shared_ptr<Job> unfinished_;
};

}  // namespace martlet
