// One process's dealings with one daemon: the connection, the arena and the engines, tied together.
#pragma once

#include <memory>
#include <span>

#include "client/allocator.h"
#include "client/arena/arena.h"
#include "client/connection/daemon_supplier.h"
#include "client/engines/cpu_engine.h"
#include "client/engines/staged_engine.h"

namespace mtier::client {

/// Thread-safe. It connects on first use.
class Session {
 public:
  explicit Session(const Settings& settings);
  ~Session();

  /// Destroys it once its transfers have ended, without waiting for that.
  static void DestroyWhenIdle(std::unique_ptr<Session> session);

  /// True in a child forked since it was made, where nothing else of it may be used.
  bool Inherited() const { return born_ != ForkCount(); }

  Connection& connection() { return connection_; }
  DaemonSupplier& supplier() { return supplier_; }
  Arena& arena() { return arena_; }
  Allocator& allocator() { return allocator_; }

  void Free(BlockId id, std::span<const mtier_stream> streams);
  void Reserve(BlockRequest request);
  /// Gives up the cached segments, and waits until the daemon has heard.
  void Trim(SegmentCache::Scope scope);
  void* View(BlockId id, int device);
  /// Null if it is already done.
  TransferPtr Start(Direction direction, std::span<const mtier_span> spans, int device,
                    const Cast& cast, std::span<const mtier_stream> streams, bool caller_waits);

 private:
  const uint64_t born_ = ForkCount();
  // Destroyed last: the daemon may free a segment as soon as it closes.
  Connection connection_;
  Agents agents_{arena_};
  DaemonSupplier supplier_{connection_, agents_};
  Arena arena_;
  BackgroundTask releaser_{[this] { arena_.cache().ReleaseSurplus(); }};
  CpuEngine cpu_engine_{CopyPool::DefaultThreads()};
  std::unique_ptr<Engine> cuda_engine_ = NewCudaEngine();
  StagedEngine staged_engine_{StagedEngine::Tuning::FromEnvironment(), cpu_engine_, *cuda_engine_};
  Allocator allocator_{*this};
};

}  // namespace mtier::client
