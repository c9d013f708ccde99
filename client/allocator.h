// Blocks by their addresses on a GPU, for a program that knows nothing of blocks.
#pragma once

#include <mutex>
#include <set>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "client/arena/block_table.h"
#include "mtier/mtier.h"

namespace mtier::client {

class Session;

/// Thread-safe. It passes over pointers that it did not give out, such as a parent process's.
class Allocator {
 public:
  /// What stands between the allocator and the tensors.
  enum class Role {
    kSole,  ///< nothing, so nothing keeps a graph's memory
    kPool,  ///< PyTorch's cache, which moves memory between streams and graphs without telling
    kUnknown,
  };

  explicit Allocator(Session& session) : session_(session) {}

  /// Throws Failure.
  void* Allocate(std::string_view bank, uint64_t size, const Stream& stream, Role role);
  void RecordStream(void* pointer, void* stream);
  void Free(void* pointer, void* stream);

 private:
  struct Allocation {
    BlockId block = kNoBlock;
    /// The first is the one that it was allocated for.
    std::vector<mtier_stream> streams;
    /// It is in a pool or a graph, so nobody tells the allocator which streams use it.
    bool on_any_stream = false;
  };

  void FreePending();
  void WarnOfOverflow(const std::pair<std::string, std::string>& banks);

  Session& session_;
  std::mutex mutex_;
  std::unordered_map<void*, Allocation> live_;
  // Freed during a capture, which following their streams would have spoilt.
  std::vector<Allocation> pending_;
  std::set<std::pair<std::string, std::string>> warned_;
};

}  // namespace mtier::client
