// Ranges that a profiler such as Nsight Systems shows, in the domain "mtier". With none attached,
// a range costs a test and a branch.
#pragma once

#include <cstdint>

namespace mtier::client {

/// Lasts as long as this does, on this thread.
class NvtxRange {
 public:
  explicit NvtxRange(const char* name, uint64_t bytes = 0);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();
};

}  // namespace mtier::client
