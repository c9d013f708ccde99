// A transfer that workers carry out. It takes none of them until all that it follows has ended, so
// a held stream or a silent agent delays only what depends on it.
#pragma once

#include "client/base/worker_pool.h"
#include "client/engines/engine.h"

namespace mtier::client {

/// Part of a batch's work. The parts run in any order, and none starts after one has thrown.
struct JobStep {
  WorkerPool* pool = nullptr;  // started
  std::function<void(const Batch&, unsigned worker)> run;
};

/// Throws if the process has too many unfinished jobs to take another.
void CheckJobLimit();

/// There is at least one step. The job follows `companion` too, if given, and shares its failure.
TransferPtr StartJob(Batch batch, std::vector<JobStep> steps, TransferPtr companion = nullptr);

}  // namespace mtier::client
