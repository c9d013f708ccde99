#include "common/wire/long_lived_memory.h"

#include <pthread.h>

namespace mtier::wire {
namespace {

struct MemoryTable {
  const MemoryTable* inherited;  // only so that leak checkers can still reach it
  Mutex mutex;
  std::map<const std::byte*, LongLivedMemory*> by_end GUARDED_BY(mutex);
};

// Never destroyed, since threads may outlive main. A child may have inherited its lock held.
MemoryTable* table = [] {
  pthread_atfork(nullptr, nullptr, [] { table = new MemoryTable{table}; });
  return new MemoryTable{nullptr};
}();

const std::byte* EndOf(std::span<const std::byte> memory) { return memory.data() + memory.size(); }

}  // namespace

LongLivedMemory::LongLivedMemory(std::span<const std::byte> memory) : memory_(memory) {
  const MutexLock lock(table->mutex);
  table->by_end[EndOf(memory_)] = this;
}

LongLivedMemory::~LongLivedMemory() {
  const MutexLock lock(table->mutex);
  table->by_end.erase(EndOf(memory_));
}

void* LongLivedMemory::RegistrationOf(std::span<const std::byte> part, const Registrar& registrar) {
  LongLivedMemory* holder = nullptr;
  {
    const MutexLock lock(table->mutex);
    const auto found = table->by_end.lower_bound(EndOf(part));
    if (found == table->by_end.end() || found->second->memory_.data() > part.data()) return nullptr;
    holder = found->second;
  }
  const MutexLock lock(holder->mutex_);
  const auto [entry, is_new] = holder->registrations_.try_emplace(&registrar);
  if (is_new) entry->second = registrar.Register(holder->memory_);
  return entry->second.get();
}

}  // namespace mtier::wire
