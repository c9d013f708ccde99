// Copies between segments and host memory: on the caller's thread when that is quickest, and
// otherwise in order on a worker.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "client/engines/copy_pool.h"
#include "client/engines/engine.h"
#include "client/engines/host_transfer.h"

namespace mtier::client {

class CpuEngine final : public Engine {
 public:
  explicit CpuEngine(unsigned threads) : pool_(threads) {}
  ~CpuEngine() override;

  TransferPtr Submit(Batch& batch) override;

 private:
  struct Job {
    Batch batch;
    std::shared_ptr<HostTransfer> transfer;
  };

  TransferPtr Enqueue(Batch& batch);
  void Work();
  void Copy(const Batch& batch);
  void CopyWithGpuBank(const Piece& piece, const Batch& batch);

  CopyPool pool_;
  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<Job> queue_;
  bool stopping_ = false;
  std::thread worker_;
};

}  // namespace mtier::client
