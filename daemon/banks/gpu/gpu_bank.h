#pragma once

#include <memory>

#include "daemon/banks/bank.h"

namespace mtier::daemon {

/// Segments are CUDA allocations on one GPU.
std::unique_ptr<Bank> OpenGpuBank(const Table& settings);

}  // namespace mtier::daemon
