#include "client/engines/staged_engine.h"

#include <algorithm>

#include "client/base/variables.h"
#include "client/engines/host_job.h"
#include "common/sizes.h"

namespace mtier::client {
namespace {

constexpr unsigned kDefaultWorkers = 8;
constexpr unsigned kMostWorkers = 64;
constexpr uint64_t kDefaultStaging = 32 * kMiB;
constexpr uint64_t kMostStaging = 16 * kGiB;

}  // namespace

StagedEngine::Tuning StagedEngine::Tuning::FromEnvironment() {
  const uint64_t staging = SizeVariable("MTIER_STAGING", kDefaultStaging, kPageBytes, kMostStaging);
  const auto workers = static_cast<unsigned>(std::min<uint64_t>(
      CountVariable("MTIER_IO_THREADS", kDefaultWorkers, kMostWorkers), staging / kPageBytes));
  return {workers, RoundDown(staging / workers, kPageBytes)};
}

StagedEngine::StagedEngine(Tuning tuning, Engine& host, Engine& gpu)
    : tuning_(tuning), host_(host), gpu_(gpu), gpu_for_staging_(NewCudaEngine()) {}

StagedEngine::StoreWorkers::StoreWorkers(unsigned count, uint64_t buffer_bytes, Engine& gpu)
    : pool("mtier-io", count) {
  while (buffers.size() < count) buffers.emplace_back(buffer_bytes, gpu);
  pool.Start();
}

StagedEngine::StoreWorkers& StagedEngine::WorkersFor(const Store::Traits& store) {
  const unsigned count = std::min(tuning_.workers, store.most_requests);
  const std::lock_guard lock(mutex_);
  return workers_.try_emplace(store.place, count, tuning_.chunk_bytes, *gpu_for_staging_)
      .first->second;
}

TransferPtr StagedEngine::Submit(Batch& batch) {
  const auto is_staged = [](const Piece& piece) { return !piece.segment->addressable(); };
  Engine& direct = batch.device == kHost ? host_ : gpu_;
  if (std::ranges::none_of(batch.pieces, is_staged)) return direct.Submit(batch);

  // All that can fail comes before anything is copied.
  batch.CheckSources();
  CheckJobLimit();
  std::vector<Piece> staged = std::move(batch.pieces);
  const auto others = std::stable_partition(staged.begin(), staged.end(), is_staged);
  std::vector<JobStep> steps;
  for (Chunk& chunk : CutIntoChunks({staged.begin(), others}, tuning_.chunk_bytes, batch.cast)) {
    chunk.segment->CheckIntact();
    StoreWorkers& workers = WorkersFor(chunk.segment->traits());
    auto move = [&workers, own = std::move(chunk)](const Batch& whole, unsigned worker) {
      workers.buffers[worker].Move(own, whole);
    };
    steps.push_back({&workers.pool, std::move(move)});
  }
  Batch addressable = batch;
  addressable.pieces.assign(others, staged.end());
  TransferPtr companion = addressable.pieces.empty() ? nullptr : direct.Submit(addressable);
  return StartJob(std::move(batch), std::move(steps), std::move(companion));
}

}  // namespace mtier::client
