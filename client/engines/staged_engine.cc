#include "client/engines/staged_engine.h"

#include <algorithm>

#include "client/base/variables.h"
#include "client/engines/cuda_engine.h"
#include "client/engines/host_transfer.h"
#include "common/sizes.h"

namespace mtier::client {
namespace {

constexpr unsigned kDefaultWorkers = 8;
constexpr unsigned kMostWorkers = 64;
constexpr uint64_t kDefaultStaging = 32 * kMiB;
constexpr uint64_t kMostStaging = 16 * kGiB;

}  // namespace

struct StagedEngine::Job final : HostTransfer {
  Batch batch;
  /// Copies the batch's other pieces.
  TransferPtr companion;
  std::vector<Chunk> chunks;
  std::vector<Crew*> crews;  // of each chunk
  /// Counts what it waits for before it starts, and then its chunks.
  std::atomic<size_t> left = 1;
  std::vector<JobPtr> followers;  // under the engine's lock
};

StagedEngine::Tuning StagedEngine::Tuning::FromEnvironment() {
  const uint64_t staging = SizeVariable("MTIER_STAGING", kDefaultStaging, kPageBytes, kMostStaging);
  const auto workers = static_cast<unsigned>(std::min<uint64_t>(
      CountVariable("MTIER_IO_THREADS", kDefaultWorkers, kMostWorkers), staging / kPageBytes));
  return {workers, RoundDown(staging / workers, kPageBytes)};
}

StagedEngine::StagedEngine(Tuning tuning, Engine& host, Engine& gpu)
    : tuning_(tuning), host_(host), gpu_(gpu), gpu_for_staging_(NewCudaEngine()) {}

StagedEngine::~StagedEngine() = default;

TransferPtr StagedEngine::Submit(Batch& batch) {
  const auto is_staged = [](const Piece& piece) { return !piece.segment->addressable(); };
  Engine& direct = batch.device == kHost ? host_ : gpu_;
  if (std::ranges::none_of(batch.pieces, is_staged)) return direct.Submit(batch);

  batch.CheckSources();
  const auto job = std::make_shared<Job>();
  const auto others = std::stable_partition(batch.pieces.begin(), batch.pieces.end(), is_staged);
  job->chunks = CutIntoChunks({batch.pieces.begin(), others}, tuning_.chunk_bytes, batch.cast);
  batch.pieces.erase(batch.pieces.begin(), others);
  job->batch = {.direction = batch.direction,
                .device = batch.device,
                .cast = batch.cast,
                .caller_waits = batch.caller_waits,
                .sources = batch.sources};
  std::vector<TransferPtr> after = batch.after;
  const Stream origin = {batch.origin, batch.device};
  Prepare(*job, !after.empty() || !batch.pieces.empty());
  if (!batch.pieces.empty()) job->companion = direct.Submit(batch);
  if (job->companion) after.push_back(job->companion);
  Follow(job, after, origin);
  return job;
}

// Does all that can fail, before anything is copied.
void StagedEngine::Prepare(Job& job, bool may_wait) {
  const std::lock_guard lock(mutex_);
  CheckQueueRoom(unfinished_);
  if (may_wait && !usher_) usher_.emplace();
  for (const Chunk& chunk : job.chunks) {
    chunk.segment->CheckIntact();
    const Store::Traits& traits = chunk.segment->traits();
    const unsigned workers = std::min(tuning_.workers, traits.most_requests);
    job.crews.push_back(
        &crews_.try_emplace(traits.place, workers, tuning_.chunk_bytes, *gpu_for_staging_)
             .first->second);
  }
}

void StagedEngine::Follow(const JobPtr& job, const std::vector<TransferPtr>& after,
                          const Stream& origin) {
  std::vector<TransferPtr> foreign;
  {
    const std::lock_guard lock(mutex_);
    ++unfinished_;
    for (const TransferPtr& earlier : after) {
      if (earlier->ended()) continue;
      if (auto* own = dynamic_cast<Job*>(earlier.get())) {
        own->followers.push_back(job);
        ++job->left;
      } else {
        foreign.push_back(earlier);
      }
    }
  }
  if (std::ranges::all_of(foreign, &Transfer::Poll)) return Advance(job);
  usher_->Add(origin, std::move(foreign), [this, job] { Advance(job); });
}

// One thing that the job waited for has ended. A loop, since a failure may run down a long chain.
void StagedEngine::Advance(JobPtr job) {
  for (std::vector<JobPtr> ready = {std::move(job)}; !ready.empty();) {
    job = std::move(ready.back());
    ready.pop_back();
    if (--job->left > 0 || Launch(job)) continue;
    std::ranges::move(Finish(*job), std::back_inserter(ready));
  }
}

bool StagedEngine::Launch(const JobPtr& job) {
  try {
    job->batch.CheckSources();
    if (job->companion && job->companion->failure() != nullptr) {
      throw Failure(*job->companion->failure());
    }
  } catch (const Failure& failure) {
    job->Spoil(failure);
    return false;
  }
  Crew::Queue queue = Crew::Queue::kAwaited;
  if (!job->batch.caller_waits) {
    queue = job->batch.direction == Direction::kRead ? Crew::Queue::kReads : Crew::Queue::kWrites;
  }
  const std::vector<Crew*> crews = std::move(job->crews);
  job->left = crews.size();
  for (size_t index = 0; index < crews.size(); ++index) {
    crews[index]->Add(queue, [this, job, index](Stage& stage) { Move(job, index, stage); });
  }
  return true;
}

void StagedEngine::Move(const JobPtr& job, size_t index, Stage& stage) {
  try {
    if (job->failure() == nullptr) {
      stage.Move(job->chunks[index], job->batch);
    }
  } catch (const std::exception& error) {
    job->Spoil(error);
  }
  if (--job->left > 0) return;
  for (JobPtr& follower : Finish(*job)) Advance(std::move(follower));
}

// Its blocks keep it for as long as they live, so it keeps nothing but how it ended.
std::vector<StagedEngine::JobPtr> StagedEngine::Finish(Job& job) {
  job.batch = Batch();
  job.companion.reset();
  job.chunks = std::vector<Chunk>();
  const std::lock_guard lock(mutex_);
  --unfinished_;
  job.End();
  return std::move(job.followers);
}

}  // namespace mtier::client
