// Moves bytes between the caller's memory, on the host or a GPU, and segments that have no address.
//
// Each drive or agent has workers of its own, so a silent one holds up no other. A worker moves one
// chunk at a time through its own buffer: while some copy and checksum, others wait for the store.
#pragma once

#include <map>
#include <mutex>

#include "client/base/worker_pool.h"
#include "client/engines/staging_buffer.h"

namespace mtier::client {

class StagedEngine final : public Engine {
 public:
  /// For each drive or agent in use.
  struct Tuning {
    /// From MTIER_IO_THREADS and MTIER_STAGING. Throws Failure.
    static Tuning FromEnvironment();

    unsigned workers = 0;
    uint64_t chunk_bytes = 0;
  };

  /// Pieces in segments that do have addresses go to `host` or `gpu`, by where their pointers are.
  StagedEngine(Tuning tuning, Engine& host, Engine& gpu);

  TransferPtr Submit(Batch& batch) override;

 private:
  struct StoreWorkers {
    StoreWorkers(unsigned count, uint64_t buffer_bytes, Engine& gpu);

    std::deque<StagingBuffer> buffers;  // by worker
    WorkerPool pool;
  };

  StoreWorkers& WorkersFor(const Store::Traits& store);

  const Tuning tuning_;
  Engine& host_;
  Engine& gpu_;
  // Apart from `gpu_`, whose streams may be waiting for the caller's.
  const std::unique_ptr<Engine> gpu_for_staging_;

  std::mutex mutex_;
  std::map<std::string, StoreWorkers> workers_;  // by place
};

}  // namespace mtier::client
