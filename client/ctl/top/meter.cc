#include "client/ctl/top/frame.h"

#include <algorithm>
#include <cmath>

namespace mtier::ctl {
namespace {

std::map<TrafficKey, Traffic> CountersOf(const Frame& frame) {
  std::map<TrafficKey, Traffic> counters;
  const auto add = [&](const TrafficKey& key, const auto& record) {
    counters[key] = {record.written_bytes, record.read_bytes};
  };
  for (const BankInfo& bank : frame.banks) add({std::nullopt, bank.id}, bank);
  for (const ClientInfo& client : frame.clients) {
    for (const mtier_holding& holding : client.holdings) add({client.id, holding.bank_id}, holding);
  }
  return counters;
}

// Clients report their own counters, so these may be anything.
uint64_t PerSecond(uint64_t before, uint64_t after, double seconds) {
  const auto bytes = static_cast<double>(after - std::min(before, after));
  return static_cast<uint64_t>(std::min(std::round(bytes / seconds), 0x1p60));
}

}  // namespace

Frame Meter::Read() {
  Frame frame;
  Deadline time;
  try {
    const std::string boot_id = client_.Daemon().boot_id;
    // First, since it has the clients report, which brings the banks' counters up to date.
    frame.clients = client_.Clients();
    time = Clock::now();
    frame.banks = client_.Banks();
    frame.daemon = client_.Daemon();
    if (frame.daemon->boot_id != boot_id) throw Error(MTIER_UNAVAILABLE, "mtierd is restarting");
  } catch (const Error& error) {
    return {.error = error, .restarts = restarts_};
  }
  std::map<TrafficKey, Traffic> before = std::exchange(counters_, CountersOf(frame));
  if (boot_id_ == frame.daemon->boot_id) {
    frame.seconds = std::chrono::duration<double>(time - time_).count();
    for (const auto& [key, after] : counters_) {
      frame.rates[key] = {PerSecond(before[key].written, after.written, *frame.seconds),
                          PerSecond(before[key].read, after.read, *frame.seconds)};
    }
  } else if (!boot_id_.empty()) {
    ++restarts_;
  }
  boot_id_ = frame.daemon->boot_id;
  time_ = time;
  frame.restarts = restarts_;
  return frame;
}

}  // namespace mtier::ctl
