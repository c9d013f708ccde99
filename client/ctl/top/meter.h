// Readings of the daemon's counters, and the rates between one and the next.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/clock.h"
#include "mtier/mtier.hpp"

namespace mtier::ctl {

/// In bytes a second.
struct Rates {
  uint64_t written = 0;
  uint64_t read = 0;
};

struct Frame {
  /// Empty if it did not answer, and `status` and `error` then say why.
  std::optional<DaemonInfo> daemon;
  mtier_status status = MTIER_OK;
  std::string error;

  std::vector<BankInfo> banks;
  std::vector<ClientInfo> clients;
  /// Since the reading before. Empty, like the rates, if this run of the daemon has given none.
  std::optional<double> seconds;
  std::map<uint32_t, Rates> bank_rates;
  /// By the client's id, then the bank's.
  std::map<std::pair<uint64_t, uint32_t>, Rates> holding_rates;
  /// Seen since the meter was made.
  unsigned restarts = 0;
};

class Meter {
 public:
  /// Throws if there is no daemon.
  explicit Meter(const std::string& socket);

  /// A daemon that does not answer is a frame too.
  Frame Read();

 private:
  Client client_;
  Frame last_;  // that had a daemon
  Deadline last_time_;
};

}  // namespace mtier::ctl
