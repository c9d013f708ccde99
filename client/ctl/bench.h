#pragma once

#include <cstdint>
#include <optional>

#include "mtier/mtier.hpp"

namespace mtier::ctl {

inline constexpr uint64_t kMaxBatchSize = uint64_t{1} << 20;

/// With neither figure, it tries one large tensor, one small, and a batch of small ones.
struct BenchOptions {
  BankRef bank;  // by default every bank
  std::optional<uint64_t> tensor_bytes;
  std::optional<uint64_t> batch_size;
  bool json = false;
};

/// Times copies between this process's host memory and each bank. Throws, once all is printed, if
/// any could not be measured.
void Bench(Client& client, const BenchOptions& options);

}  // namespace mtier::ctl
