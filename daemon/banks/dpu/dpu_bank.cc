#include "daemon/banks/dpu/dpu_bank.h"

#include "common/checksums.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "common/wire/ucx.h"
#include "daemon/config/token.h"

namespace mtier::daemon {
namespace {

// For an agent that has been silent, and may have come back this moment.
constexpr std::chrono::milliseconds kReturnWait{250};
// For the space that has just been released, before more is asked for.
constexpr std::chrono::seconds kFlushWait{1};

wire::HostPort ReadAddress(const Setting& address) {
  if (address.Text().empty()) {
    address.Reject(fmt::format("is missing. Give the agent's, such as dpu0:{}", kAgentPort));
  }
  wire::HostPort where;
  try {
    where = wire::HostPort::Parse(address.Text(), kAgentPort);
  } catch (const Failure& failure) {
    address.Reject(failure.what());
  }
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

uint64_t Sum(const Sighting& seen, uint64_t (v1::Bank::*figure)() const) {
  uint64_t sum = 0;
  for (const v1::Bank& bank : seen.chain) {
    sum = std::min(sum + std::min((bank.*figure)(), kMaxBytes), kMaxBytes);
  }
  return RoundDown(sum, kPageBytes);
}

}  // namespace

DpuBank::DpuBank(const Table& settings)
    : facts_{.kind = v1::BANK_KIND_DPU,
             .most_capacity = kMaxBytes,
             .granularity = kPageBytes,
             .handle_types = {v1::HANDLE_TYPE_TICKET},
             .addressable = false},
      size_(settings.Get("size", "100%")),
      remote_bank_(ReadRemoteBank(settings.Get("remote_bank", ""))),
      transport_(ReadTransport(settings)) {
  const wire::HostPort where = ReadAddress(settings.Get("address", ""));
  const uint64_t capacity = ReadCapacity(size_, kPageBytes, kMaxBytes, "that any bank may have");
  if (!IsPercentage(size_)) fixed_capacity_ = facts_.capacity = capacity;
  link_ = AgentPeer::To(where, {ReadToken(settings.Get("token_file", "")), ReadEncrypt(settings)});
  link_->watch().Follow(remote_bank_);
}

// The broker takes these two steps itself, so as to pass on its caller's wait and a larger wish.
std::unique_ptr<Segment> DpuBank::Create(uint64_t size, const Lessee& lessee) {
  const Wait wait;
  Reach(wait);
  return Lease(size, 0, lessee, wait);
}

uint64_t DpuBank::Measure(const Setting& size) const {
  const uint64_t far_capacity = extent().far_capacity;
  if (far_capacity > 0) {
    return ReadCapacity(size, kPageBytes, far_capacity, "that the agent has for it");
  }
  if (IsPercentage(size)) {
    size.Reject("the agent has not been reached, so its size is not known. Give one such as 8GiB");
  }
  return ReadCapacity(size, kPageBytes, kMaxBytes, "that any bank may have");
}

void DpuBank::Reconfigure(const Table& settings, uint64_t capacity) {
  const std::lock_guard lock(mutex_);
  size_ = settings.Get("size", "100%");
  fixed_capacity_ = capacity;
}

DpuBank::Extent DpuBank::ExtentOf(const Sighting& seen) const {
  Extent extent{.far_capacity = Sum(seen, &v1::Bank::capacity_bytes),
                .capacity = fixed_capacity_,
                .shared = Sum(seen, &v1::Bank::shared_bytes)};
  if (extent.far_capacity == 0) return extent;
  if (extent.capacity == 0) {
    const std::lock_guard lock(mutex_);
    extent.capacity = RoundDown(size_.Size(extent.far_capacity), kPageBytes);
  }
  extent.capacity = std::min(extent.capacity, extent.far_capacity);
  return extent;
}

void DpuBank::Describe(v1::Bank& bank) const {
  const Sighting seen = Look();
  const Extent extent = ExtentOf(seen);
  bank.set_capacity_bytes(extent.capacity);
  bank.set_shared_bytes(extent.shared);
  bank.set_leased_bytes(bank.leased_bytes() + extent.shared);
  bank.set_peak_bytes(std::max(bank.peak_bytes(), bank.leased_bytes()));
  bank.set_available_bytes(0);
  if (!seen.ready()) {
    bank.set_state("offline");
    bank.set_detail(WhyOffline(seen).what());
    return;
  }
  std::string detail =
      fmt::format("agent {}, bank {}", link_->address(), Quote(seen.chain[0].name()));
  for (size_t i = 1; i < seen.chain.size(); ++i) detail += " then " + Quote(seen.chain[i].name());
  if (const std::string mismatch = Mismatch(seen); !mismatch.empty()) {
    bank.set_detail(fmt::format("{}, unusable: {}", detail, mismatch));
    return;
  }
  const bool ucx = TransportTo(seen) == v1::TRANSPORT_UCX;
  bank.set_detail(fmt::format("{}, {} over {}", detail,
                              link_->encrypts() ? "encrypted" : "in clear", ucx ? "UCX" : "TCP"));
  if (transport_ == v1::TRANSPORT_UNSPECIFIED && !ucx) {
    bank.add_fallbacks("TCP rather than UCX: " + WhyNotUcx(seen));
  }
  bank.set_available_bytes(
      std::min(extent.capacity - std::min(extent.capacity, bank.leased_bytes()),
               Sum(seen, &v1::Bank::available_bytes)));
}

Sighting DpuBank::Reach(const Wait& wait) const {
  link_->watch().AwaitSound(std::min(wait.deadline, Clock::now() + kReturnWait));
  link_->Refresh(wait.deadline);
  Sighting seen = Look();
  RequireReady(seen);
  return seen;
}

Offline DpuBank::WhyOffline(const Sighting& seen) const {
  return {seen.within_grace ? Code::kNotYet : Code::kUnavailable,
          fmt::format("agent {}: {}", link_->address(), seen.problem)};
}

std::string DpuBank::Mismatch(const Sighting& seen) const {
  if (transport_ != v1::TRANSPORT_UCX || seen.welcome.has_ucx()) return "";
  return "its transport is ucx, and its agent has no UCX plug-in (install that, or use tcp)";
}

std::string DpuBank::WhyNotUcx(const Sighting& seen) const {
  if (!wire::HasRdma()) return "this machine has no RDMA device";
  if (!wire::HasUcx()) return "the UCX plug-in is not installed";
  if (!seen.welcome.has_ucx()) return "the agent has no UCX plug-in";
  if (!seen.welcome.has_rdma()) return "the agent's machine has no RDMA device";
  return link_->encrypts() ? "UCX cannot encrypt, so it needs encrypt = false at both ends" : "";
}

v1::Transport DpuBank::TransportTo(const Sighting& seen) const {
  if (transport_ != v1::TRANSPORT_UNSPECIFIED) return transport_;
  return WhyNotUcx(seen).empty() ? v1::TRANSPORT_UCX : v1::TRANSPORT_TCP;
}

v1::AgentReply DpuBank::Call(const Sighting& seen, const v1::AgentRequest& request,
                             const Wait& wait) const {
  try {
    return link_->Call(seen, request, wait);
  } catch (const wire::Broken& broken) {
    const Sighting now = Look();
    RequireReady(now);
    const bool restarted = now.welcome.boot_id() != seen.welcome.boot_id();
    throw Offline(restarted ? Code::kNotYet : Code::kUnavailable,
                  fmt::format("agent {}: {}", link_->address(), broken.what()));
  } catch (const Failure& failure) {
    Fail(failure.code(), "at agent {}, {}", link_->address(), failure.what());
  }
}

std::unique_ptr<FarSegment> DpuBank::NewSegment(const Sighting& seen, const Lessee& lessee) const {
  v1::Ticket terms;
  terms.set_address(seen.address.Text());
  terms.set_transport(TransportTo(seen));
  terms.set_may_fall_back(transport_ == v1::TRANSPORT_UNSPECIFIED &&
                          terms.transport() == v1::TRANSPORT_UCX);
  terms.set_in_clear(!link_->encrypts());
  terms.set_grace_ms(seen.welcome.grace_ms());
  return std::make_unique<FarSegment>(*link_, seen.welcome.boot_id(), lessee, std::move(terms));
}

std::unique_ptr<FarSegment> DpuBank::Lease(uint64_t least, uint64_t preferred, const Lessee& lessee,
                                           const Wait& wait) const {
  link_->Flush(std::min(wait.deadline, Clock::now() + kFlushWait));
  const Sighting seen = Look();
  RequireReady(seen);
  std::unique_ptr<FarSegment> segment = NewSegment(seen, lessee);
  v1::AgentRequest request = segment->NewRequest();
  v1::LeaseRequest& lease = *request.mutable_lease();
  lease.set_lease_id(segment->id());
  lease.set_bank_id(seen.chain[0].id());
  lease.set_least_bytes(least);
  lease.set_preferred_bytes(preferred);
  try {
    segment->Granted(Call(seen, request, wait).lease().size_bytes(), least);
  } catch (const Failure& failure) {
    if (failure.code() == Code::kOutOfMemory) segment->Disown();
    // An agent that is stopping, or at its limit of connections, is passed over like an absent one.
    if (failure.code() == Code::kUnavailable && !wait.cancelled()) {
      throw Offline(failure.code(), failure.what());
    }
    throw;
  }
  return segment;
}

std::unique_ptr<Bank> OpenDpuBank(const Table& settings) {
  return std::make_unique<DpuBank>(settings);
}

}  // namespace mtier::daemon
