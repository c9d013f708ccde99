// What RDMA needs of a machine and of a process.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace mtier::wire {

/// Such as "mlx5_0:1". Without one, a plain socket is faster than UCX.
std::vector<std::string> RdmaPorts();

/// Whether `ulimit -l` lets this process register so much memory in all.
bool MayLock(uint64_t bytes);

/// Why this process may register too little memory to use RDMA, with the remedy; or "".
std::string LockLimitProblem();

}  // namespace mtier::wire
