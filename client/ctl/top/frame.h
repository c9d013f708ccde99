// A frame of top: a reading of the daemon's counters, with the rates since the one before.
#pragma once

#include <map>

#include "client/ctl/formatting.h"
#include "common/clock.h"

namespace mtier::ctl {

/// Bytes, or bytes a second.
struct Traffic {
  uint64_t written = 0;
  uint64_t read = 0;
};

/// A client's id, or none for all clients, and a bank's.
using TrafficKey = std::pair<std::optional<uint64_t>, uint32_t>;

struct Frame {
  /// Empty if it did not answer, and `error` then says why.
  std::optional<DaemonInfo> daemon;
  std::optional<Error> error;
  std::vector<BankInfo> banks;
  std::vector<ClientInfo> clients;
  /// Since the reading before. Empty, like `rates`, in the first reading of each run of the daemon.
  std::optional<double> seconds;
  std::map<TrafficKey, Traffic> rates;
  /// How many the meter has seen.
  unsigned restarts = 0;
};

/// The lines fit in `size`.
std::vector<std::string> Render(const Frame& frame, TerminalSize size);
Json ToJson(const Frame& frame);

class Meter {
 public:
  explicit Meter(Client client) : client_(std::move(client)) {}

  /// Returns a frame even if the daemon does not answer.
  Frame Read();

 private:
  Client client_;
  unsigned restarts_ = 0;
  // Of the last reading that was answered.
  std::string boot_id_;
  std::map<TrafficKey, Traffic> counters_;
  Deadline time_;
};

}  // namespace mtier::ctl
