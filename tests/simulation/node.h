// One run of the daemon after another. Each is the real service over simulated banks, and has
// beside it a plain model of what the service should say.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "daemon/service/service.h"
#include "tests/simulation/bank.h"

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
  /// Asks a client for its cache in some banks. False if it is stopped, and does not answer.
  using Trim = std::function<bool(const std::vector<BankId>&)>;

  Node();

  bool running() const { return service_ != nullptr; }
  uint64_t boot() const { return boot_; }
  void Kill();
  /// The shares are kept by some starts, as under systemd, and not by others.
  void Start();
  BankId NumberOf(Place bank) const { return (bank + first_number_) % kBanks.size(); }
  Place PlaceOf(BankId id) const { return (id + kBanks.size() - first_number_) % kBanks.size(); }

  ClientId Connect(UserId user, Trim trim);
  void Disconnect(ClientId client);
  void Declare(ClientId client, LeaseId lease, const Holding& holding);
  void Readopt(ClientId client, uint64_t version);
  /// Tries the banks from `first` to `last`. Throws Failure.
  Holding Lease(ClientId client, LeaseId lease, Place first, Place last, uint64_t least,
                uint64_t preferred);
  void Release(ClientId client, LeaseId lease);
  /// Returns the version.
  uint64_t Publish(ClientId client, LeaseId lease, const std::string& name, bool transient);
  std::optional<Holding> Attach(ClientId client, LeaseId lease, const std::string& name);
  void Unpublish(UserId user, const std::string& name);

  void Resize();
  void StopAwaiting();
  /// What other threads and processes do meanwhile: clients answer notices, and the reaper frees.
  void RunBackground();
  void Drain();

  void Check() const;
  const std::map<LeaseId, Holding>& HoldingsOf(ClientId client) const {
    return clients_.at(client)->holdings;
  }

 private:
  struct Client final : daemon::ClientChannel {
    bool SendNotice(const v1::Notice& next) override;
    void SendDescriptor(LeaseId, Fd) override {}

    daemon::Identity identity;
    Trim trim;
    std::optional<v1::Notice> notice;  // until it is answered
    std::set<BankId> trimmed;          // since its latest lease call began
    std::map<LeaseId, Holding> holdings;
    std::map<LeaseId, std::string> handles;
  };
  struct Version {
    daemon::ShareKey key;
    Holding holding;
    bool named = true;
    bool transient = false;
    bool awaited = false;
    ClientId publisher = 0;
  };

  daemon::CallContext CallOf(ClientId client) const { return {clients_.at(client)->identity}; }
  void AddBank(daemon::Catalog& catalog, Place bank);
  /// Whether `size` more bytes stay within the bank's size and the client's quotas.
  bool Fits(Place bank, const daemon::Identity& client, uint64_t size) const;
  /// The version that the name means, or 0.
  uint64_t Named(const daemon::ShareKey& key) const;
  void Unname(const daemon::ShareKey& key);
  void DropUnkept();

  daemon::DescriptorStore no_systemd_{false};
  std::array<std::shared_ptr<SimulatedBank>, kBanks.size()> banks_;
  std::unique_ptr<daemon::Service> service_;
  uint64_t boot_ = 0;
  BankId first_number_ = 0;
  std::array<daemon::Ledger::Limits, kBanks.size()> limits_;
  std::map<ClientId, std::shared_ptr<Client>> clients_;
  std::map<uint64_t, Version> versions_;
  uint64_t last_version_ = 0;
};

}  // namespace mtier::simulation
