// One run of the daemon after another. Each has a real ledger and real shares, which it drives as
// the broker does, and beside them a plain model of what they should say.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "daemon/ledger/shares.h"

namespace mtier::simulation {

using daemon::BankId;
using daemon::ClientId;
using daemon::LeaseId;
using daemon::UserId;

/// A bank, by its place here, overflows to the next. Its number changes from run to run.
inline constexpr std::array<const char*, 3> kBanks = {"gpu", "host", "disk"};
using Place = size_t;

/// A lease, or with a version a hold on a share.
struct Holding {
  Place bank = 0;
  uint64_t size = 0;
  uint64_t version = 0;

  bool operator==(const Holding&) const = default;
};

class Node {
 public:
  Node() { Start(); }

  bool running() const { return run_ != nullptr; }
  uint64_t boot() const { return boot_; }
  void Kill() { run_.reset(); }
  /// The shares are kept by some starts, as under systemd, and not by others.
  void Start();
  BankId NumberOf(Place bank) const { return (bank + first_number_) % kBanks.size(); }
  Place PlaceOf(BankId id) const { return (id + kBanks.size() - first_number_) % kBanks.size(); }

  /// `trim` asks the client for its cache in a bank.
  ClientId Connect(UserId user, std::function<void(BankId)> trim);
  void Disconnect(ClientId client);
  void Declare(ClientId client, LeaseId lease, const Holding& holding);
  void Readopt(ClientId client, uint64_t version);
  std::optional<Holding> Lease(ClientId client, LeaseId lease, Place bank, uint64_t least,
                               uint64_t preferred);
  void Release(ClientId client, LeaseId lease);
  /// Returns the version.
  uint64_t Publish(ClientId client, LeaseId lease, const std::string& name, bool transient);
  std::optional<Holding> Attach(ClientId client, LeaseId lease, const std::string& name);
  void Unpublish(UserId user, const std::string& name);

  void Resize();
  void StopAwaiting();
  /// Frees an ended segment, or finds it still mapped.
  void Reap();
  void Drain();

  void Check() const;
  const std::map<LeaseId, Holding>& HoldingsOf(ClientId client) const {
    return run_->clients.at(client).holdings;
  }

 private:
  struct Client {
    UserId user = 0;
    std::function<void(BankId)> trim;
    std::map<LeaseId, Holding> holdings;
  };
  struct Version {
    daemon::ShareKey key;
    Holding holding;
    bool named = true;
    bool transient = false;
    bool awaited = false;
    ClientId publisher = 0;
  };
  struct Ended {
    UserId user = 0;
    Place bank = 0;
    uint64_t size = 0;
    bool lingers = false;
  };
  struct Run {
    daemon::Ledger ledger;
    daemon::Shares shares{ledger, {}};
    std::map<ClientId, Client> clients;
    std::map<daemon::SegmentId, Ended> ended;
  };
  /// By the model: the bytes of one bank, and those that count against one tenant's quotas.
  struct Count {
    uint64_t all = 0, shared = 0, ended = 0, client = 0, user = 0;
  };

  Count CountIn(Place bank, daemon::Tenant tenant) const;
  bool Fits(Place bank, daemon::Tenant tenant, uint64_t size) const;
  void Note(const daemon::Shares::Ended& ended);
  void Free(daemon::SegmentId segment);
  void Unname(const daemon::ShareKey& key);
  void DropUnkept();

  std::unique_ptr<Run> run_;
  uint64_t boot_ = 0;
  BankId first_number_ = 0;
  std::array<daemon::Ledger::Limits, kBanks.size()> limits_;
  std::map<uint64_t, Version> versions_;
  uint64_t last_id_ = 0;
};

}  // namespace mtier::simulation
