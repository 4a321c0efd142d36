// What Python calls through ctypes. Each function returns null, or the text of an error.
#include <mutex>
#include <string>

#include "runtime/threads.h"
#include "table/lookup.h"
#include "table/registry.h"
#include "table/snapshot.h"

#define MARTLET_API extern "C" __attribute__((visibility("default"))) const char*

using namespace martlet;

namespace {

template <class Call>
const char* guarded(Call call) {
  thread_local std::string message;
  try {
    call();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

template <class Change>
const char* changing(int64_t handle, Change change) {
  return guarded([&] {
    const auto table = get_table(handle);
    std::unique_lock lock(table->mutex);
    change(*table);
  });
}

}  // namespace

MARTLET_API martlet_set_threads(int64_t count) {
  return guarded([&] { set_thread_count(int(count)); });
}

MARTLET_API martlet_create(const Settings* settings, int64_t* handle) {
  return guarded([&] { *handle = add_table(std::make_shared<Table>(*settings)); });
}

MARTLET_API martlet_drop(int64_t handle) {
  return guarded([&] { drop_table(handle); });
}

MARTLET_API martlet_swap(int64_t first, int64_t second) {
  return guarded([&] { swap_tables(first, second); });
}

MARTLET_API martlet_describe(int64_t handle, Settings* settings, int64_t* size, int64_t* bytes, int64_t* waiting) {
  return guarded([&] {
    const auto table = get_table(handle);
    std::shared_lock lock(table->mutex);
    *settings = table->settings();
    *size = table->size();
    *bytes = table->bytes();
    *waiting = table->waiting ? table->waiting->size() : 0;
  });
}

MARTLET_API martlet_lookup(int64_t handle, Columns* columns) {
  return guarded([&] {
    const auto table = get_table(handle);
    const ColumnKeys given(*columns, columns->text != nullptr);
    if (columns->counters) return read_counters(*table, given.keys, columns->counters);
    lookup({{table.get(), {given.keys, columns->size, nullptr, kSum, columns->rows, size_t(table->dim())}, false}});
  });
}

MARTLET_API martlet_count_foreign(int64_t handle, const Columns* columns, int64_t* count) {
  return guarded([&] {
    const auto table = get_table(handle);
    const ColumnKeys given(*columns, columns->text != nullptr);
    for (size_t i = 0; i < columns->size; ++i) *count += !table->owns(given.keys.bits[i]);
  });
}

MARTLET_API martlet_put(int64_t handle, int64_t part, const Columns* columns) {
  return changing(handle, [&](Table& table) { restore(table, Part(part), *columns); });
}

MARTLET_API martlet_adopt(int64_t handle, const Settings* saved, int64_t drop_pending) {
  return changing(handle, [&](Table& table) {
    table.adopt(*saved);
    if (drop_pending) table.pending.clear();
  });
}

MARTLET_API martlet_start_delta(int64_t handle) {
  return changing(handle, [&](Table& table) { table.start_delta(); });
}

MARTLET_API martlet_remove(int64_t handle, const Columns* columns, int64_t as_eviction) {
  return changing(handle, [&](Table& table) {
    const size_t before = table.size();
    table.remove(ColumnKeys(*columns, columns->text != nullptr).keys);
    if (as_eviction) table.count_evictions(before - table.size());
  });
}

MARTLET_API martlet_snapshot_open(int64_t handle, int64_t changes, Snapshot** snapshot, Settings* settings,
                                  int64_t* size, int64_t* since) {
  return guarded([&] {
    *snapshot = new Snapshot(get_table(handle), changes);
    *since = (*snapshot)->since();
    *settings = (*snapshot)->settings();
    *size = (*snapshot)->size();
  });
}

MARTLET_API martlet_snapshot_read(Snapshot* snapshot, int64_t part, Columns* out) {
  return guarded([&] { snapshot->read(Part(part), *out); });
}

MARTLET_API martlet_snapshot_close(Snapshot* snapshot) {
  return guarded([&] { delete snapshot; });
}
