#include "tests/simulation/node.h"

#include <algorithm>

#include "common/sizes.h"
#include "tests/simulation/world.h"

namespace mtier::simulation {
namespace {

using daemon::Ledger;
using daemon::ServiceState;
using daemon::ShareKey;

constexpr std::array<uint64_t, kBanks.size()> kGranularity = {2 * kMiB, 4 * kKiB, 4 * kKiB};
constexpr std::array kKinds = {v1::BANK_KIND_GPU, v1::BANK_KIND_HOST, v1::BANK_KIND_DISK};

uint64_t AnyLimit() { return (4 + world.Below(60)) * 2 * kMiB; }
std::string ManifestOf(uint64_t version) { return fmt::format("version {}", version); }

// Whether `call` fails with `code`. Any other failure ends the simulation.
bool FailsWith(Code code, const std::function<void()>& call) {
  try {
    call();
    return false;
  } catch (const Failure& failure) {
    Require(failure.code() == code, failure.what());
    return true;
  }
}

}  // namespace

bool Node::Client::SendNotice(const v1::Notice& next) {
  Require(!notice, "a client has one notice at a time");
  notice = next;
  return true;
}

Node::Node() {
  world.meanwhile = [this] { RunBackground(); };
  Start();
}

void Node::Kill() {
  service_.reset();
  clients_.clear();
}

void Node::Start() {
  ++world.events["starts"];
  ++boot_;
  first_number_ = world.Below(kBanks.size());
  daemon::Catalog catalog;
  for (BankId id = 0; id < kBanks.size(); ++id) AddBank(catalog, PlaceOf(id));
  const bool stored = world.OneIn(2);
  std::erase_if(versions_, [&](const auto& entry) { return !stored || !entry.second.named; });
  for (auto& [id, version] : versions_) {
    version.publisher = 0;
    version.awaited = version.transient;
    banks_[version.holding.bank]->Keep({.uid = version.key.user,
                                        .name = version.key.name,
                                        .manifest = std::make_shared<std::string>(ManifestOf(id)),
                                        .serial = id,
                                        .version_id = id},
                                       version.holding.size, version.transient);
    ++world.events["shares restored"];
  }
  service_ = std::make_unique<daemon::Service>(std::move(catalog), no_systemd_);
  service_->recovery.RecoverShares();
  service_->recovery.ExpectDeclarations();
}

void Node::AddBank(daemon::Catalog& catalog, Place bank) {
  daemon::BankConfig& config = catalog.config.banks.emplace_back();
  config.name = kBanks[bank];
  if (bank + 1 < kBanks.size()) config.overflow = NumberOf(bank + 1);
  const auto any_quota = [&](const char* key) {
    if (!world.OneIn(4)) return Ledger::kNoQuota;
    const uint64_t quota = AnyLimit();
    config.settings.Add({key, std::to_string(quota)});
    return quota;
  };
  limits_[bank] = {AnyLimit(), any_quota("client_quota"), any_quota("user_quota")};
  // The ledger has counted the segment by the time that it is made.
  const auto creating = [this, bank](const daemon::Identity& client, uint64_t size) {
    Require(size % kGranularity[bank] == 0, "a grant is what was asked for");
    Require(banks_[bank]->bytes() + size <= limits_[bank].capacity && Fits(bank, client, 0),
            "no grant passes a size or a quota");
  };
  banks_[bank] = std::make_shared<SimulatedBank>(kKinds[bank], kGranularity[bank], creating);
  catalog.slots.push_back({banks_[bank], limits_[bank].capacity});
}

ClientId Node::Connect(UserId user, Trim trim) {
  const auto client = std::make_shared<Client>();
  client->trim = std::move(trim);
  client->identity =
      service_->FindClient(service_->Connect({.credentials = {user}}, client).token).value();
  clients_[client->identity.id] = client;
  return client->identity.id;
}

void Node::Disconnect(ClientId client) {
  service_->Disconnect(client);
  clients_.erase(client);
  DropUnkept();
  const ServiceState& state = service_->state;
  const MutexLock lock(state.mutex);
  Require(state.ledger.LeaseCount(client) + state.shares.HoldCount(client) == 0,
          "a dead client ends at zero");
}

void Node::Declare(ClientId client, LeaseId lease, const Holding& holding) {
  Client& own = *clients_.at(client);
  const UserId user = own.identity.credentials.uid;
  v1::DeclareRequest request;
  v1::Declaration& declared = *request.add_declarations();
  declared.set_lease_id(lease);
  declared.set_bank(kBanks[holding.bank]);
  declared.set_kind(kKinds[holding.bank]);
  declared.set_size_bytes(holding.size);
  declared.set_version_id(holding.version);
  declared.set_uid(user);
  service_->recovery.Declare(own.identity, request);
  ++world.events["declarations"];
  own.holdings[lease] = holding;
  if (holding.version != 0) versions_.try_emplace(holding.version, Version{{user}, holding, false});
}

void Node::Readopt(ClientId client, uint64_t version) {
  v1::DeclareRequest request;
  request.add_kept_version_ids(version);
  service_->recovery.Declare(clients_.at(client)->identity, request);
  const auto found = versions_.find(version);
  if (found == versions_.end() || !found->second.named) return;
  found->second.publisher = client;
  found->second.awaited = false;
}

Holding Node::Lease(ClientId client, LeaseId lease, Place first, Place last, uint64_t least,
                    uint64_t preferred) {
  Client& own = *clients_.at(client);
  const bool repeated = own.holdings.contains(lease);
  const auto fits = [&](Place bank) {
    return Fits(bank, own.identity, RoundUp(least, kGranularity[bank]));
  };
  const bool first_had_room = fits(first);
  const auto& [capacity, client_quota, user_quota] = limits_[first];
  const bool cache_could_help = least <= std::min({capacity, client_quota, user_quota}) &&
                                std::ranges::any_of(own.holdings, [&](const auto& entry) {
                                  return entry.second.bank == first && entry.second.version == 0;
                                });
  own.trimmed.clear();
  const uint64_t faults = world.faults;
  const auto check_passed_over = [&] {
    Require(world.faults != faults || !first_had_room, "a bank with room grants");
    Require(world.faults != faults || !cache_could_help || own.trimmed.contains(NumberOf(first)),
            "a full bank asks for caches first");
  };

  v1::LeaseRequest request;
  request.set_lease_id(lease);
  request.set_bank_id(NumberOf(first));
  request.set_overflow_limit(last - first);
  request.set_least_bytes(least);
  request.set_preferred_bytes(preferred);
  request.add_accepted_handles(v1::HANDLE_TYPE_TICKET);
  daemon::CallContext call = CallOf(client);
  call.cancelled = [] { return world.Fault(200, "cancellations"); };
  v1::LeaseResponse response;
  try {
    response = service_->leases.Lease(call, request);
  } catch (const Failure&) {
    check_passed_over();
    Require(world.faults != faults || !fits(last), "a bank with room grants");
    throw;
  }
  const Holding granted{PlaceOf(response.bank_id()), response.size_bytes()};
  Require(granted.size >= least && granted.bank >= first && granted.bank <= last,
          "a grant is what was asked for");
  Require(own.handles.try_emplace(lease, response.handle()).first->second == response.handle(),
          "a repeated lease is the same lease");
  if (repeated) return granted;
  ++world.events["leases"];
  if (granted.bank != first) {
    ++world.events["overflows"];
    check_passed_over();
  }
  return own.holdings[lease] = granted;
}

void Node::Release(ClientId client, LeaseId lease) {
  service_->leases.Release(client, lease);
  clients_.at(client)->holdings.erase(lease);
  DropUnkept();
}

uint64_t Node::Publish(ClientId client, LeaseId lease, const std::string& name, bool transient) {
  Client& own = *clients_.at(client);
  const ShareKey key = {own.identity.credentials.uid, name};
  const uint64_t version = ++last_version_;
  v1::PublishRequest request;
  request.set_lease_id(lease);
  request.set_name(name);
  request.set_manifest(ManifestOf(version));
  request.set_transient(transient);
  request.set_version_id(version);
  const auto publish = [&] {
    Require(service_->shares.Publish(CallOf(client), request).version_id() == version,
            "a publication says what it made");
  };
  if (Named(key) != 0) {
    Require(FailsWith(Code::kAlreadyExists, publish), "a name is taken only with replace");
    request.set_replace(true);
  }
  while (FailsWith(Code::kDataLoss, publish)) Check();
  if (world.OneIn(10)) publish();  // its reply was lost
  Unname(key);
  Holding holding = own.holdings.extract(lease).mapped();
  holding.version = version;
  versions_[version] = {key, holding, true, transient, false, client};
  DropUnkept();
  ++world.events["shares"];
  return version;
}

std::optional<Holding> Node::Attach(ClientId client, LeaseId lease, const std::string& name) {
  Client& own = *clients_.at(client);
  v1::AttachRequest request;
  request.set_lease_id(lease);
  request.set_name(name);
  request.add_accepted_handles(v1::HANDLE_TYPE_TICKET);
  v1::AttachResponse response;
  FailsWith(Code::kNotFound,
            [&] { response = service_->shares.Attach(CallOf(client), request, [](size_t) {}); });
  const uint64_t version = Named({own.identity.credentials.uid, name});
  Require(response.share().version_id() == version, "a name means its latest version");
  if (version == 0) return std::nullopt;
  const Holding held{PlaceOf(response.segment().bank_id()), response.segment().size_bytes(),
                     version};
  Require(held == versions_.at(version).holding && response.manifest() == ManifestOf(version),
          "a reader gets what was published");
  ++world.events["attachments"];
  return own.holdings[lease] = held;
}

void Node::Unpublish(UserId user, const std::string& name) {
  const bool missing = FailsWith(
      Code::kNotFound, [&] { service_->shares.Unpublish({{.credentials = {user}}}, name); });
  Require(missing == (Named({user, name}) == 0), "no name outlasts its share");
  Unname({user, name});
  DropUnkept();
}

void Node::Resize() {
  const Place bank = world.Below(kBanks.size());
  v1::ResizeRequest request;
  request.set_bank(kBanks[bank]);
  request.set_size(std::to_string(limits_[bank].capacity = AnyLimit()));
  service_->admin.Resize({}, request);
}

void Node::StopAwaiting() {
  service_->recovery.StopAwaitingPublishers();
  for (auto& [id, version] : versions_) version.awaited = false;
  DropUnkept();
}

void Node::RunBackground() {
  for (const auto& [id, client] : clients_) {
    if (!client->notice) continue;
    const auto& asked = client->notice->trim_bank_ids();
    if (!client->trim({asked.begin(), asked.end()})) continue;
    ++world.events["reclaims"];
    client->trimmed.insert(asked.begin(), asked.end());
    v1::Report report;
    report.set_sequence(std::exchange(client->notice, std::nullopt)->sequence());
    service_->Report(id, report);
  }
  service_->state.reaper.ReapDue();
}

void Node::Drain() {
  while (!versions_.empty()) {
    const ShareKey key = versions_.begin()->second.key;
    Unpublish(key.user, key.name);
  }
  world.SleepUntil(world.now + std::chrono::minutes(1));
  RunBackground();
  Check();
  for (const auto& bank : banks_) Require(bank->bytes() == 0, "all ends at zero");
}

void Node::Check() const {
  const ServiceState& state = service_->state;
  const MutexLock lock(state.mutex);
  Require(state.ledger.Consistent() && state.shares.Consistent(), "bytes add up");
  for (Place bank = 0; bank < kBanks.size(); ++bank) {
    std::map<UserId, uint64_t> by_user;
    uint64_t leased = 0;
    uint64_t shared = 0;
    for (const auto& [id, client] : clients_) {
      uint64_t bytes = 0;
      for (const auto& [lease, held] : client->holdings) {
        if (held.bank == bank && held.version == 0) bytes += held.size;
      }
      Require(state.ledger.UsageOf({id}, NumberOf(bank)).client == bytes, "bytes add up");
      by_user[client->identity.credentials.uid] += bytes;
      leased += bytes;
    }
    for (const auto& [id, version] : versions_) {
      if (version.holding.bank != bank) continue;
      by_user[version.key.user] += version.holding.size;
      shared += version.holding.size;
    }
    const Ledger::Account& account = state.ledger.account(NumberOf(bank));
    Require(account.leased == banks_[bank]->bytes() && account.shared == shared &&
                account.leased == leased + shared + account.ending + account.lingering,
            "bytes add up");
    // The rest of a user's bytes are in segments that have ended.
    for (const auto& [user, bytes] : by_user) {
      Require(state.ledger.UsageOf({0, user}, NumberOf(bank)).user >= bytes, "bytes add up");
    }
  }
  size_t named = 0;
  for (const auto& [id, version] : versions_) {
    const auto segment = state.shares.Find(daemon::Shares::VersionId{version.key.user, id});
    Require(segment && (state.shares.Find(version.key) == segment) == version.named,
            "a share lasts as long as it is kept, and a name means its latest version");
    named += version.named ? 1 : 0;
  }
  Require(state.shares.names().size() == named, "no name outlasts its share");
}

bool Node::Fits(Place bank, const daemon::Identity& client, uint64_t size) const {
  const ServiceState& state = service_->state;
  const MutexLock lock(state.mutex);
  const Ledger::Usage usage =
      state.ledger.UsageOf({client.id, client.credentials.uid}, NumberOf(bank));
  const Ledger::Limits& limits = limits_[bank];
  return banks_[bank]->bytes() + size <= limits.capacity &&
         usage.client + size <= limits.client_quota && usage.user + size <= limits.user_quota;
}

uint64_t Node::Named(const ShareKey& key) const {
  for (const auto& [id, version] : versions_) {
    if (version.named && version.key == key) return id;
  }
  return 0;
}

void Node::Unname(const ShareKey& key) {
  for (auto& [id, version] : versions_) version.named &= version.key != key;
}

void Node::DropUnkept() {
  std::set<uint64_t> read;
  for (const auto& [id, client] : clients_) {
    for (const auto& [lease, held] : client->holdings) read.insert(held.version);
  }
  std::erase_if(versions_, [&](const auto& entry) {
    const Version& version = entry.second;
    const bool wanted =
        !version.transient || version.awaited || clients_.contains(version.publisher);
    return !(version.named && wanted) && !read.contains(entry.first);
  });
}

}  // namespace mtier::simulation
