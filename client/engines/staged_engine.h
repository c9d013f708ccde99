// Moves bytes between the caller's memory, on the host or a GPU, and segments that have no address.
//
// A transfer waits for what it follows without taking a worker, and then hands its chunks to the
// crews of their stores. So a held stream or a silent agent delays only what depends on it.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "client/engines/crew.h"
#include "client/engines/usher.h"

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
  ~StagedEngine() override;

  TransferPtr Submit(Batch& batch) override;

 private:
  struct Job;
  using JobPtr = std::shared_ptr<Job>;

  void Prepare(Job& job, bool may_wait);
  void Follow(const JobPtr& job, const std::vector<TransferPtr>& after, const Stream& origin);
  void Advance(JobPtr job);
  bool Launch(const JobPtr& job);
  void Move(const JobPtr& job, size_t index, Stage& stage);
  std::vector<JobPtr> Finish(Job& job);

  const Tuning tuning_;
  Engine& host_;
  Engine& gpu_;
  // Apart from `gpu_`, whose streams may be waiting for the caller's.
  const std::unique_ptr<Engine> gpu_for_staging_;

  std::mutex mutex_;
  size_t unfinished_ = 0;
  std::map<std::string, Crew> crews_;  // by place
  std::optional<Usher> usher_;
};

}  // namespace mtier::client
