#include "daemon/banks/dpu/dpu_bank.h"

#include "common/checksums.h"
#include "common/protocol.h"
#include "common/random.h"
#include "common/sizes.h"
#include "common/text.h"
#include "common/wire/rdma.h"
#include "common/wire/ucx.h"
#include "daemon/banks/dpu/agent_client.h"
#include "daemon/banks/dpu/client_paths.h"
#include "daemon/banks/remote_shares.h"
#include "daemon/config/token.h"

namespace mtier::daemon {
namespace {

// For an agent that has been silent, and may have come back this moment.
constexpr std::chrono::milliseconds kReturnWait{250};
// For the space that has just been released, before more is asked for.
constexpr std::chrono::seconds kFlushWait{1};
// Likewise, before the figures or the shares are looked at.
constexpr std::chrono::milliseconds kFlushWaitToList{250};

wire::HostPort ReadAddress(const Table& settings) {
  const Setting address =
      settings.Require("address", fmt::format("Give the agent's, such as dpu0:{}", kAgentPort));
  wire::HostPort where =
      address.Parse([](auto& text) { return wire::HostPort::Parse(text, kAgentPort); });
  if (where.port == 0) address.Reject("the port is 0. Give the one that the agent listens on");
  return where;
}

std::string ReadRemoteBank(const Setting& setting) {
  if (setting.Text().size() > kMaxBankNameBytes || Printable(setting.Text()) != setting.Text()) {
    setting.Reject(
        fmt::format("{} cannot name a bank. Give a name or number from the agent's "
                    "mtierctl banks",
                    Quote(setting.Text())));
  }
  return setting.Text();
}

v1::Transport ReadTransport(const Table& settings) {
  const Setting setting = settings.Get("transport", "auto");
  const auto transport = static_cast<v1::Transport>(setting.Choice({"auto", "tcp", "ucx"}));
  if (transport == v1::TRANSPORT_UCX && ReadEncrypt(settings)) {
    setting.Reject(
        "UCX cannot encrypt. Use tcp, or on a network that you trust set encrypt = false here and "
        "at the agent");
  }
  if (transport == v1::TRANSPORT_UCX && !wire::HasUcx()) {
    setting.Reject("the UCX plug-in is not installed. Build mtier with libucx-dev, or use tcp");
  }
  return transport;
}

bool IsPercentage(const Setting& size) { return size.Text().ends_with('%'); }

uint64_t Sum(const RemoteBankStatus& seen, uint64_t (v1::Bank::*figure)() const) {
  uint64_t sum = 0;
  for (const v1::Bank& bank : seen.chain) {
    sum = std::min(sum + std::min((bank.*figure)(), kMaxBytes), kMaxBytes);
  }
  return RoundDown(sum, kPageBytes);
}

// Where the agent's bank `id` comes in what a dpu bank reaches.
std::optional<size_t> OverflowSteps(const RemoteBankStatus& seen, uint32_t id) {
  const auto found = std::ranges::find(seen.chain, id, &v1::Bank::id);
  if (found == seen.chain.end()) return std::nullopt;
  return found - seen.chain.begin();
}

void DropUserFromName(v1::Share& share) {
  share.set_name(share.name().substr(share.name().rfind('/') + 1));
}

// The way to the bank that `remote_bank` names, and to those that it overflows to.
struct RemoteBank {
  RemoteBankStatus Status() const { return agent->watch().Status(name); }

  Offline WhyOffline(const RemoteBankStatus& seen) const {
    return {seen.within_grace ? Code::kNotYet : Code::kUnavailable,
            fmt::format("agent {}: {}", agent->address(), seen.problem)};
  }

  RemoteBankStatus RequireReady() const {
    RemoteBankStatus seen = Status();
    if (!seen.ready()) throw WhyOffline(seen);
    return seen;
  }

  // Throws Offline, or Failure with what the agent refused.
  v1::AgentReply Call(const CallContext& call, const RemoteBankStatus& seen,
                      const v1::AgentRequest& request) const {
    try {
      return agent->Call(call, seen, request);
    } catch (const wire::Broken& broken) {
      const bool restarted = RequireReady().welcome.boot_id() != seen.welcome.boot_id();
      throw Offline(restarted ? Code::kNotYet : Code::kUnavailable,
                    fmt::format("agent {}: {}", agent->address(), broken.what()));
    } catch (const Failure& failure) {
      Fail(failure.code(), "at agent {}, {}", agent->address(), failure.what());
    }
  }

  std::string name;
  std::shared_ptr<AgentClient> agent;
};

// A client's lease, or its hold on a share, at an agent. It exists from before the agent is asked,
// so that whatever comes of the asking is released with it. Destroying it never waits.
class RemoteSegment final : public RemoteShareSegment {
 public:
  // `ticket` lacks the holder, the lease and its size.
  RemoteSegment(const RemoteBank& bank, const RemoteBankStatus& seen, const Identity& client,
                v1::Ticket ticket)
      : bank_(bank),
        boot_id_(seen.welcome.boot_id()),
        holder_(bank.agent->HolderOf(client)),
        ticket_(std::move(ticket)) {
    ticket_.set_holder_id(holder_.id());
    ticket_.set_holder_key(bank.agent->KeyOf(holder_));
    ticket_.set_lease_id(RandomId());
  }
  ~RemoteSegment() override { BeginRelease(); }

  // The agent chooses the size, as for a LeaseRequest.
  void Lease(const CallContext& call, const RemoteBankStatus& seen, uint64_t least,
             uint64_t preferred) {
    v1::AgentRequest request = NewRequest();
    v1::LeaseRequest& lease = *request.mutable_lease();
    lease.set_lease_id(ticket_.lease_id());
    lease.set_bank_id(seen.chain[0].id());
    lease.set_least_bytes(least);
    lease.set_preferred_bytes(preferred);
    try {
      SetSize(bank_.Call(call, seen, request).lease().size_bytes(), least);
    } catch (const Failure& failure) {
      if (failure.code() == Code::kOutOfMemory) owned_ = false;
      // An agent that is stopping, or at its limit of connections, is passed over as if absent.
      if (failure.code() != Code::kUnavailable || call.cancelled()) throw;
      throw Offline(failure.code(), failure.what());
    }
  }

  v1::Share PublishAtAgent(const CallContext& call, const v1::PublishRequest& asked) override {
    const RemoteBankStatus seen = bank_.RequireReady();
    if (seen.welcome.boot_id() != boot_id_) {
      Fail(Code::kDataLoss,
           "cannot publish {}: agent {} has restarted, and what was written there is lost. Write "
           "it again",
           Quote(asked.name()), bank_.agent->address());
    }
    v1::AgentRequest request = NewRequest();
    *request.mutable_publish() = asked;
    request.mutable_publish()->set_lease_id(ticket_.lease_id());
    v1::Share share = bank_.Call(call, seen, request).publish().share();
    owned_ = false;
    return share;
  }

  v1::AttachResponse Attach(const CallContext& call, const ShareKey& key,
                            const std::string& name) override {
    const RemoteBankStatus seen = bank_.RequireReady();
    if (seen.welcome.boot_id() != boot_id_) {
      Fail(size_ > 0 ? Code::kDataLoss : Code::kNotYet,
           "agent {} has restarted, and has no hold on {}. Attach it anew", bank_.agent->address(),
           Quote(name));
    }
    v1::AgentRequest request = NewRequest();
    request.mutable_attach()->set_lease_id(ticket_.lease_id());
    request.mutable_attach()->set_name(fmt::format("{}/{}", key.user, key.name));
    v1::AttachResponse response = std::move(*bank_.Call(call, seen, request).mutable_attach());
    SetSize(response.segment().size_bytes(), 1);
    if (!OverflowSteps(seen, response.share().bank_id())) {
      Fail(Code::kNotYet, "share {} has just moved to another bank. Try again", Quote(name));
    }
    DropUserFromName(*response.mutable_share());
    return response;
  }

  Handle Export(v1::HandleType) const override {
    v1::Ticket ticket = ticket_;
    ticket.set_size_bytes(size_);
    return {.bytes = ticket.SerializeAsString()};
  }
  std::optional<uint64_t> granted_bytes() const override { return size_; }
  bool InUse() const override { return false; }
  void BeginRelease() override {
    if (!owned_.exchange(false)) return;
    bank_.agent->releases().Release(holder_, ticket_.lease_id(), size_ == 0);
  }

 private:
  v1::AgentRequest NewRequest() const {
    v1::AgentRequest request;
    *request.mutable_holder() = holder_;
    return request;
  }

  void SetSize(uint64_t size, uint64_t least) {
    if (size < least || size > kMaxBytes || size % kPageBytes != 0) {
      Fail(Code::kInternal,
           "agent {} gave {} bytes where whole pages of at least {} were due. Install matching "
           "versions of mtierd",
           bank_.agent->address(), size, least);
    }
    size_ = size;
  }

  const RemoteBank& bank_;
  const std::string boot_id_;  // the agent's; the segment does not outlive its restart
  const v1::Holder holder_;
  v1::Ticket ticket_;
  std::atomic<uint64_t> size_ = 0;  // until it is granted
  // False once it is released, or the agent has refused it or made a share of it.
  std::atomic<bool> owned_ = true;
};

class DpuBank final : public Bank, RemoteShareStore {
 public:
  explicit DpuBank(const Table& settings)
      : remote_{ReadRemoteBank(settings.Get("remote_bank", ""))},
        transport_(ReadTransport(settings)),
        size_(settings.Get("size", "100%")) {
    const wire::HostPort where = ReadAddress(settings);
    const uint64_t capacity = ReadCapacity(size_, kPageBytes, kMaxBytes, "that any bank may have");
    if (!IsPercentage(size_)) fixed_capacity_ = facts_.capacity = capacity;
    remote_.agent =
        AgentClient::To(where, {ReadToken(settings.Get("token_file", "")), ReadEncrypt(settings)});
    facts_.agent = remote_.agent.get();
  }

  const BankFacts& facts() const override { return facts_; }
  bool ReachableFrom(const std::string&) const override { return true; }
  const RemoteShareStore* remote_shares() const override { return this; }

  // Does not wait for the agent.
  void Start() override {
    subscription_ = agent().watch().Follow(remote_.name);
    agent().Start();
  }
  void Stop() override { agent().Stop(); }
  void BeginRefresh(Deadline began) const override {
    agent().AwaitReleases(began + kFlushWaitToList);
    agent().watch().RequestPoll();
  }
  void AwaitRefresh(Deadline began) const override { agent().watch().AwaitPoll(began); }
  void NotePath(ClientId client, const std::string& fallback) override {
    paths_.Note(client, fallback);
  }
  void ForgetClient(ClientId client) override {
    agent().ForgetClient(client);
    paths_.Forget(client);
  }

  std::string CheckReady(const CallContext& call) const override {
    agent().watch().AwaitEndOfSilence(Clock::now() + kReturnWait);
    // A hold that has been released may be all that keeps a share in the agent's figures.
    agent().AwaitReleases(Clock::now() + kFlushWait);
    agent().Refresh(call);
    return WhyUnusable(remote_.RequireReady());
  }

  std::unique_ptr<Segment> Create(uint64_t size, const SegmentRequest& request) override {
    agent().AwaitReleases(Clock::now() + kFlushWait);
    if (!remote_.Status().ready()) agent().Refresh(request.call);
    const RemoteBankStatus seen = remote_.RequireReady();
    const uint64_t least = request.least.value_or(size);
    auto segment = NewSegment(seen, request.call.client);
    segment->Lease(request.call, seen, least, size > RoundUp(least, kPageBytes) ? size : 0);
    return segment;
  }

  uint64_t Measure(const Setting& size) const override {
    if (const uint64_t most = UsageOf(remote_.Status()).most_capacity; most > 0) {
      return ReadCapacity(size, kPageBytes, most, "that the agent has for it");
    }
    if (IsPercentage(size)) {
      size.Reject(
          "the agent has not been reached, so its size is not known. Give one such as 8GiB");
    }
    return ReadCapacity(size, kPageBytes, kMaxBytes, "that any bank may have");
  }

  void Resize(uint64_t capacity) override {
    const MutexLock lock(mutex_);
    fixed_capacity_ = capacity;
  }

  void Reconfigure(const Table& settings, uint64_t capacity) override {
    const MutexLock lock(mutex_);
    size_ = settings.Get("size", "100%");
    fixed_capacity_ = capacity;
  }

  std::optional<RemoteUsage> remote_usage() const override { return UsageOf(remote_.Status()); }

  // As last seen: it does not wait for the agent.
  void Describe(v1::Bank& bank) const override {
    const RemoteBankStatus seen = remote_.Status();
    const RemoteUsage usage = UsageOf(seen);
    bank.set_capacity_bytes(usage.capacity);
    bank.set_shared_bytes(usage.shared);
    bank.set_leased_bytes(bank.leased_bytes() + usage.shared);
    bank.set_peak_bytes(std::max(bank.peak_bytes(), bank.leased_bytes()));
    bank.set_available_bytes(0);
    if (!seen.ready()) {
      bank.set_state("offline");
      bank.set_detail(remote_.WhyOffline(seen).what());
      return;
    }
    std::string detail =
        fmt::format("agent {}, bank {}", agent().address(), Quote(seen.chain[0].name()));
    for (size_t i = 1; i < seen.chain.size(); ++i) detail += " then " + Quote(seen.chain[i].name());
    if (const std::string why = WhyUnusable(seen); !why.empty()) {
      bank.set_detail(fmt::format("{}, unusable: {}", detail, why));
      return;
    }
    const ClientPaths::Summary path = PathTo(seen);
    bank.set_detail(fmt::format("{}, {} over {}", detail,
                                agent().encrypts() ? "encrypted" : "in clear", path.transports));
    if (!path.fallback.empty()) bank.add_fallbacks("TCP rather than UCX: " + path.fallback);
    bank.set_available_bytes(
        std::min(usage.capacity - std::min(usage.capacity, bank.leased_bytes()),
                 Sum(seen, &v1::Bank::available_bytes)));
  }

  std::string agent_id() const override { return remote_.Status().welcome.boot_id(); }

  std::vector<FoundShare> List(const CallContext& call, UserId user,
                               const std::string* name) const override {
    const RemoteBankStatus seen = remote_.RequireReady();
    v1::AgentRequest request;
    request.mutable_holder()->set_uid(user);
    v1::ListSharesRequest& asked = *request.mutable_list_shares();
    if (name != nullptr) asked.set_name(*name);
    v1::ListSharesResponse listed;
    try {
      listed = std::move(*remote_.Call(call, seen, request).mutable_list_shares());
    } catch (const Offline&) {
      throw;
    } catch (const Failure& failure) {
      // An agent that is stopping, or too busy, must not stand in the way of other banks' shares.
      if (failure.code() != Code::kUnavailable || call.cancelled()) throw;
      throw Offline(Code::kNotYet, failure.what());
    }
    std::vector<FoundShare> found;
    for (const bool damaged : {false, true}) {
      for (v1::Share& share : damaged ? *listed.mutable_damaged() : *listed.mutable_shares()) {
        const std::optional<size_t> steps = OverflowSteps(seen, share.bank_id());
        if (!steps) continue;
        DropUserFromName(share);
        found.push_back({.share = std::move(share),
                         .damaged = damaged,
                         .agent_id = seen.welcome.boot_id(),
                         .overflow_steps = *steps,
                         .unusable = !WhyUnusable(seen).empty()});
      }
    }
    return found;
  }

  std::unique_ptr<RemoteShareSegment> NewHold(const Identity& client) const override {
    return NewSegment(remote_.Status(), client);
  }

  void Unpublish(const CallContext& call, const ShareKey& key) const override {
    v1::AgentRequest request;
    request.mutable_holder()->set_uid(key.user);
    request.mutable_unpublish()->set_name(key.name);
    try {
      remote_.Call(call, remote_.RequireReady(), request);
    } catch (const Failure& failure) {
      // It was there a moment ago, so this is a request sent twice, or a race with the same end.
      if (failure.code() != Code::kNotFound) throw;
    }
  }

 private:
  AgentClient& agent() const { return *remote_.agent; }

  RemoteUsage UsageOf(const RemoteBankStatus& seen) const {
    const uint64_t most = Sum(seen, &v1::Bank::capacity_bytes);
    const MutexLock lock(mutex_);
    uint64_t capacity = fixed_capacity_;
    if (most > 0) {
      capacity = std::min(most, capacity > 0 ? capacity : RoundDown(size_.Size(most), kPageBytes));
    }
    return {capacity, Sum(seen, &v1::Bank::shared_bytes), most};
  }

  // Why the agent, which is ready, can serve no client of this bank; or "".
  std::string WhyUnusable(const RemoteBankStatus& seen) const {
    if (transport_ != v1::TRANSPORT_UCX || seen.welcome.has_ucx()) return "";
    return "its transport is ucx, and its agent has no UCX plug-in (install that, or use tcp)";
  }

  // Why auto means TCP, or "".
  std::string WhyNotUcx(const RemoteBankStatus& seen) const {
    if (wire::RdmaPorts().empty()) return "this machine has no RDMA device";
    if (!wire::HasUcx()) return "the UCX plug-in is not installed";
    if (!seen.welcome.has_ucx()) return "the agent has no UCX plug-in";
    const std::string& problem = seen.welcome.rdma_problem();
    if (!seen.welcome.has_rdma() && problem.empty())
      return "the agent's machine has no RDMA device";
    if (agent().encrypts()) return "UCX cannot encrypt, so it needs encrypt = false at both ends";
    return problem.empty() ? "" : "at the agent, " + Printable(problem);
  }

  ClientPaths::Summary PathTo(const RemoteBankStatus& seen) const {
    if (transport_ == v1::TRANSPORT_TCP) return {"TCP"};
    if (transport_ == v1::TRANSPORT_UCX) return {"UCX"};
    const std::string why = WhyNotUcx(seen);
    return why.empty() ? paths_.Summarize() : ClientPaths::Summary{"TCP", why};
  }

  v1::Transport TransportTo(const RemoteBankStatus& seen) const {
    if (transport_ != v1::TRANSPORT_UNSPECIFIED) return transport_;
    return WhyNotUcx(seen).empty() ? v1::TRANSPORT_UCX : v1::TRANSPORT_TCP;
  }

  std::unique_ptr<RemoteSegment> NewSegment(const RemoteBankStatus& seen,
                                            const Identity& client) const {
    v1::Ticket ticket;
    ticket.set_address(seen.address.Text());
    ticket.set_transport(TransportTo(seen));
    ticket.set_may_fall_back(transport_ == v1::TRANSPORT_UNSPECIFIED &&
                             ticket.transport() == v1::TRANSPORT_UCX);
    ticket.set_in_clear(!agent().encrypts());
    ticket.set_grace_ms(seen.welcome.grace_ms());
    return std::make_unique<RemoteSegment>(remote_, seen, client, std::move(ticket));
  }

  // Its capacity is 0 where the size is a part of the agent's.
  BankFacts facts_{.kind = v1::BANK_KIND_DPU,
                   .most_capacity = kMaxBytes,
                   .granularity = kPageBytes,
                   .handle_types = {v1::HANDLE_TYPE_TICKET},
                   .addressable = false};
  RemoteBank remote_;
  AgentWatch::Subscription subscription_;
  const v1::Transport transport_;  // unspecified for auto
  ClientPaths paths_;
  mutable Mutex mutex_;
  Setting size_ GUARDED_BY(mutex_);
  uint64_t fixed_capacity_ GUARDED_BY(mutex_) = 0;  // 0 while the size is a part of the agent's
};

}  // namespace

std::unique_ptr<Bank> OpenDpuBank(const Table& settings) {
  return std::make_unique<DpuBank>(settings);
}

}  // namespace mtier::daemon
