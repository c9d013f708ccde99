// One process's dealings with one daemon: the connection, the arena and the engines, tied together.
#pragma once

#include <memory>
#include <span>

#include "client/allocator.h"
#include "client/arena/arena.h"
#include "client/arena/tidier.h"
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
  static void Retire(std::unique_ptr<Session> session);

  /// True in a child forked since it was made, where nothing else of it may be used.
  bool Inherited() const { return born_ != ForkCount(); }

  Connection& connection() { return connection_; }
  DaemonSupplier& supplier() { return supplier_; }
  Arena& arena() { return arena_; }
  Allocator& allocator() { return allocator_; }

  void Free(BlockId id, std::span<const mtier_stream> streams);
  void Reserve(Arena::Request request);
  /// Gives up what is surplus now, and the rest when its transfers have ended.
  void Tidy();
  void* View(BlockId id, int device);
  /// Null if it is already done.
  TransferPtr Start(Direction direction, std::span<const mtier_span> spans, int device,
                    const Cast& cast, std::span<const mtier_stream> streams, bool caller_waits);

 private:
  void Heed(const v1::Notice& notice);
  uint64_t HeedAgent(const std::set<std::string>& banks, bool trim);
  v1::Report Report();
  void DropLost();

  const uint64_t born_ = ForkCount();
  // Destroyed last: the daemon may free a segment as soon as it closes.
  Connection connection_;
  Agents agents_;
  DaemonSupplier supplier_;
  Arena arena_;
  Tidier tidier_{arena_};
  CpuEngine cpu_engine_;
  std::unique_ptr<Engine> cuda_engine_;
  StagedEngine staged_engine_;
  Allocator allocator_{*this};
};

}  // namespace mtier::client
