#include "table/registry.h"

#include <mutex>
#include <random>
#include <stdexcept>
#include <unordered_map>

namespace martlet {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<int64_t, std::shared_ptr<Table>> tables;
  // A random start, so that a graph from another process finds nothing here.
  int64_t next = int64_t(std::random_device()()) << 30;

  std::shared_ptr<Table>& at(int64_t handle) {
    const auto found = tables.find(handle);
    if (found == tables.end()) throw std::invalid_argument("this table no longer exists");
    return found->second;
  }
};

Registry& registry() {
  static Registry* instance = new Registry;  // Never destroyed: ops may still run at exit.
  return *instance;
}

}  // namespace

int64_t add_table(std::shared_ptr<Table> table) {
  std::lock_guard lock(registry().mutex);
  registry().tables[++registry().next] = std::move(table);
  return registry().next;
}

std::shared_ptr<Table> get_table(int64_t handle) {
  std::lock_guard lock(registry().mutex);
  return registry().at(handle);
}

void drop_table(int64_t handle) {
  std::shared_ptr<Table> last;  // Freed after the lock is released.
  std::lock_guard lock(registry().mutex);
  last = std::move(registry().at(handle));
  registry().tables.erase(handle);
}

void swap_tables(int64_t first, int64_t second) {
  std::lock_guard lock(registry().mutex);
  std::swap(registry().at(first), registry().at(second));
}

}  // namespace martlet
