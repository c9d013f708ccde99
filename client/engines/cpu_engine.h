// Copies between segments and host memory: on the caller's thread when that is quickest, and
// otherwise on a worker.
#pragma once

#include "client/engines/copy_pool.h"
#include "client/engines/engine.h"

namespace mtier::client {

class CpuEngine final : public Engine {
 public:
  explicit CpuEngine(unsigned threads) : pool_(threads) {}

  TransferPtr Submit(Batch& batch) override;

 private:
  void Copy(const Batch& batch);
  void CopyWithGpuBank(const Piece& piece, const Batch& batch);

  CopyPool pool_;
};

}  // namespace mtier::client
