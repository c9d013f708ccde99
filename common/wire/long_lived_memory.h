// RDMA reaches only memory that is registered with the device, which is slow to do. UCX's own cache
// of registrations needs its memory hooks, so mtier says itself which memory will last.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>

#include "common/mutex.h"

namespace mtier::wire {

/// What memory is registered with.
class Registrar {
 public:
  virtual ~Registrar() = default;

  /// Null if it cannot be. The registration ends with the last pointer.
  virtual std::shared_ptr<void> Register(std::span<const std::byte> memory) const = 0;
};

/// While this lives, wires register its memory once, at the first use. Destroy it after the last
/// use, and before the memory is unmapped.
class LongLivedMemory {
 public:
  explicit LongLivedMemory(std::span<const std::byte> memory);
  LongLivedMemory(const LongLivedMemory&) = delete;
  LongLivedMemory& operator=(const LongLivedMemory&) = delete;
  ~LongLivedMemory();

  /// The registration of the long-lived memory that holds `part`, or null. Thread-safe.
  static void* RegistrationOf(std::span<const std::byte> part, const Registrar& registrar);

 private:
  const std::span<const std::byte> memory_;
  Mutex mutex_;
  std::map<const Registrar*, std::shared_ptr<void>> registrations_ GUARDED_BY(mutex_);
};

}  // namespace mtier::wire
