// What Slurm tells a job's processes.
#pragma once

#include <algorithm>
#include <string>

#include "common/text.h"

namespace mtier {

/// Empty outside a job.
inline std::string SlurmJob() { return Environment("SLURM_JOB_ID"); }

/// Lists the step's tasks on this node, which are all under one memory limit.
inline constexpr const char* kSlurmTasksVariable = "SLURM_GTIDS";

/// 1 outside a job.
inline int64_t SlurmTasksOnNode() {
  return 1 + std::ranges::count(Environment(kSlurmTasksVariable), ',');
}

}  // namespace mtier
