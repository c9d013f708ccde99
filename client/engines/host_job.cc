#include "client/engines/host_job.h"

#include <pthread.h>

namespace mtier::client {
namespace {

constexpr size_t kMaxUnfinishedJobs = size_t{1} << 20;
std::atomic<size_t> unfinished_jobs = 0;

[[gnu::constructor]] void ForgetJobsInChildren() {
  pthread_atfork(nullptr, nullptr, [] { unfinished_jobs = 0; });
}

// Apart from its transfer, which the blocks keep for as long as they live.
struct HostJob {
  Batch batch;
  std::vector<JobStep> steps;
  TransferPtr companion;
  std::atomic<size_t> steps_left = steps.size();
  TransferPtr transfer = std::make_shared<Transfer>();
};

void RunStep(HostJob& job, const JobStep& step, unsigned worker) {
  try {
    if (job.transfer->failure() == nullptr) step.run(job.batch, worker);
  } catch (const std::exception& error) {
    job.transfer->MarkFailed(error);
  }
  if (--job.steps_left > 0) return;
  --unfinished_jobs;
  job.transfer->MarkEnded();
}

// Even a job that has failed is ended by a worker, or a failure would recurse down a long chain.
void PostSteps(const std::shared_ptr<HostJob>& job) {
  try {
    job->batch.CheckSources();
    if (job->companion) job->companion->Finish();
  } catch (const Failure& failure) {
    job->transfer->MarkFailed(failure);
  }
  using enum WorkerPool::Queue;
  const bool reads = job->batch.direction == Direction::kRead;
  const auto queue = job->batch.caller_waits ? kAwaited : reads ? kReads : kWrites;
  for (const JobStep& step : job->steps) {
    step.pool->Post([job, &step](unsigned worker) { RunStep(*job, step, worker); }, queue);
  }
}

}  // namespace

void CheckJobLimit() {
  if (unfinished_jobs < kMaxUnfinishedJobs) return;
  Fail(Code::kOutOfMemory, "{} transfers are queued, which is the limit. Wait for some first",
       kMaxUnfinishedJobs);
}

TransferPtr StartJob(Batch batch, std::vector<JobStep> steps, TransferPtr companion) {
  std::vector<TransferPtr> after = std::move(batch.after);
  if (companion) after.push_back(companion);
  // NOLINTNEXTLINE(modernize-make-shared): before Clang 16, that cannot make an aggregate
  const std::shared_ptr<HostJob> job(
      new HostJob{std::move(batch), std::move(steps), std::move(companion)});
  ++unfinished_jobs;
  WhenAllEnded(std::move(after), [job] { PostSteps(job); });
  return job->transfer;
}

}  // namespace mtier::client
