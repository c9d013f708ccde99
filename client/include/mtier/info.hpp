// Part of <mtier/mtier.hpp>: the daemon's figures. Each owns its text, and otherwise is the C
// record.
#ifndef MTIER_INFO_HPP_
#define MTIER_INFO_HPP_

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "mtier/block.hpp"

namespace mtier {

namespace detail {

// Runs `list(visit, context)`, converting each record. No exception may pass through the library.
template <typename Value, typename Record, typename List>
std::vector<Value> Collect(const List& list) {
  struct State {
    std::vector<Value> values;
    std::exception_ptr error;
  } state;
  const auto visit = [](const Record* record, void* context) {
    auto& own = *static_cast<State*>(context);
    try {
      own.values.emplace_back(*record);
    } catch (...) {
      own.error = std::current_exception();
    }
  };
  Check(list(+visit, &state));
  if (state.error) std::rethrow_exception(state.error);
  return std::move(state.values);
}

}  // namespace detail

struct DaemonInfo {
  explicit DaemonInfo(const mtier_daemon_info& c)
      : version(c.version),
        socket(c.socket),
        boot_id(c.boot_id),
        protocol_version(c.protocol_version),
        pid(c.pid),
        client_count(c.client_count),
        bank_count(c.bank_count),
        uptime_seconds(c.uptime_seconds) {}

  std::string version, socket, boot_id;
  uint32_t protocol_version, pid, client_count, bank_count;
  uint64_t uptime_seconds;
};

struct BankInfo {
  explicit BankInfo(const mtier_bank_info& c)
      : id(c.id),
        name(c.name),
        kind(c.kind),
        state(c.state),
        detail(c.detail),
        capacity_bytes(c.capacity_bytes),
        leased_bytes(c.leased_bytes),
        available_bytes(c.available_bytes),
        peak_bytes(c.peak_bytes),
        reserve_bytes(c.reserve_bytes),
        written_bytes(c.written_bytes),
        read_bytes(c.read_bytes),
        fallbacks(c.fallbacks, c.fallbacks + c.fallback_count) {
    if (c.overflow_bank_id >= 0) overflow_bank_id = c.overflow_bank_id;
  }

  uint32_t id;
  std::string name, kind, state, detail;
  uint64_t capacity_bytes, leased_bytes, available_bytes, peak_bytes, reserve_bytes;
  uint64_t written_bytes, read_bytes;
  std::vector<std::string> fallbacks;
  std::optional<uint32_t> overflow_bank_id;
};

struct ClientInfo {
  explicit ClientInfo(const mtier_client_info& c)
      : id(c.id), pid(c.pid), uid(c.uid), job(c.job), command(c.command) {
    for (uint32_t i = 0; i < c.holding_count; ++i) holdings.push_back(*c.holdings[i]);
  }

  uint64_t id;
  uint32_t pid, uid;
  std::string job, command;
  std::vector<mtier_holding> holdings;
};

struct ShareInfo {
  explicit ShareInfo(const mtier_share_info& c)
      : name(c.name),
        bank(c.bank),
        size_bytes(c.size_bytes),
        version(c.version),
        bank_id(c.bank_id),
        uid(c.uid),
        readers(c.readers),
        is_public((c.flags & MTIER_PUBLIC) != 0),
        keep((c.flags & MTIER_TRANSIENT) == 0) {}

  std::string name, bank;
  uint64_t size_bytes, version;
  uint32_t bank_id, uid, readers;
  bool is_public, keep;
};

}  // namespace mtier

#endif  // MTIER_INFO_HPP_
