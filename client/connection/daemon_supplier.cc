#include "client/connection/daemon_supplier.h"

#include <cerrno>

#include "client/segments/gpu.h"
#include "client/segments/staged_segment.h"
#include "common/protocol.h"
#include "common/random.h"
#include "common/text.h"

namespace mtier::client {
namespace {

using Purpose = StagedSegment::Purpose;

// Generous, since the daemon ignores spaces around a name.
constexpr size_t kMaxBankTextBytes = 4 * kMaxBankNameBytes;

class DaemonLease final : public Lease {
 public:
  DaemonLease(Connection& connection, const std::shared_ptr<DaemonLink>& link,
              const v1::Declaration& held)
      : holdings_(connection.holdings()), link_(link), id_(held.lease_id()) {
    holdings_.Add(held, link);
    if (!link->open()) connection.Wake();
  }
  ~DaemonLease() override { holdings_.Release(id_); }

  DaemonWatch Watch() const override {
    return [weak = link_] {
      const auto link = weak.lock();
      return link && link->DaemonLives();
    };
  }

  uint64_t id() const { return id_; }
  std::shared_ptr<DaemonLink> link() const { return link_.lock(); }

 private:
  Holdings& holdings_;
  std::weak_ptr<DaemonLink> link_;  // that granted it
  uint64_t id_;
};

struct Grant {
  const v1::LeaseResponse& response;
  PrivateFd descriptor;
  const v1::Share* share = nullptr;  // for a hold
};

template <typename Request>
void Accept(Request& request, bool fabric) {
  request.clear_accepted_handles();
  for (const auto type : {v1::HANDLE_TYPE_MEMFD, v1::HANDLE_TYPE_CUDA_FD, v1::HANDLE_TYPE_CUDA_IPC,
                          v1::HANDLE_TYPE_FILE, v1::HANDLE_TYPE_TICKET}) {
    request.add_accepted_handles(type);
  }
  if (fabric) request.add_accepted_handles(v1::HANDLE_TYPE_CUDA_FABRIC);
}

v1::BankKind KindThatGives(v1::HandleType type) {
  if (type == v1::HANDLE_TYPE_MEMFD) return v1::BANK_KIND_HOST;
  if (type == v1::HANDLE_TYPE_FILE) return v1::BANK_KIND_DISK;
  return type == v1::HANDLE_TYPE_TICKET ? v1::BANK_KIND_DPU : v1::BANK_KIND_GPU;
}

v1::Declaration DeclarationOf(uint64_t lease, const Grant& grant) {
  v1::Declaration declaration;
  declaration.set_lease_id(lease);
  declaration.set_bank(grant.response.bank());
  declaration.set_kind(KindThatGives(grant.response.handle_type()));
  declaration.set_size_bytes(grant.response.size_bytes());
  if (grant.share != nullptr) {
    declaration.set_version_id(grant.share->version_id());
    declaration.set_uid(grant.share->uid());
  }
  return declaration;
}

[[noreturn]] void FailRestarted(const std::string& name) {
  Fail(Code::kUnavailable,
       "mtierd restarted before share {} was published. Write it to a new block, and publish that",
       Quote(name));
}

// How a segment is to be opened.
struct OpenOptions {
  Agents& agents;
  int device;
  Purpose purpose;
};

std::unique_ptr<Segment> OpenRemote(const v1::LeaseResponse& response,
                                    const std::shared_ptr<Lease>& lease,
                                    const OpenOptions& options) {
  v1::Ticket ticket;
  if (!ticket.ParseFromString(response.handle()) || ticket.size_bytes() > kMaxBytes) {
    Fail(Code::kInternal, "mtierd's ticket cannot be read. Install matching versions");
  }
  return std::make_unique<StagedSegment>(lease, ticket.size_bytes(), options.purpose,
                                         options.agents.OpenStore(ticket, response.bank()));
}

std::unique_ptr<Segment> Map(Grant& grant, const std::shared_ptr<Lease>& lease,
                             const OpenOptions& options) {
  const Access access =
      options.purpose == Purpose::kAttached ? Access::kReadOnly : Access::kWritable;
  const v1::LeaseResponse& response = grant.response;
  const v1::HandleType type = response.handle_type();
  // At the limit, the kernel delivers the packet and drops its descriptor.
  if ((type == v1::HANDLE_TYPE_MEMFD || type == v1::HANDLE_TYPE_CUDA_FD ||
       type == v1::HANDLE_TYPE_FILE) &&
      !grant.descriptor) {
    FailErrno(EMFILE, "receive a segment");
  }
  // Closed before the lease can end, so that the daemon finds the segment unused.
  PrivateFd descriptor = std::move(grant.descriptor);
  if (type == v1::HANDLE_TYPE_MEMFD) {
    return MapHostSegment(lease, response.size_bytes(), access, std::move(descriptor));
  }
  if (type == v1::HANDLE_TYPE_FILE) {
    return std::make_unique<StagedSegment>(lease, response.size_bytes(), options.purpose,
                                           NewFileStore(std::move(descriptor), response.bank_id()));
  }
  if (type == v1::HANDLE_TYPE_TICKET) return OpenRemote(response, lease, options);
  GpuHandle handle{.descriptor = descriptor.get(),
                   .bytes = response.handle(),
                   .gpu_uuid = response.gpu_uuid(),
                   .access = access};
  if (type == v1::HANDLE_TYPE_CUDA_FABRIC) handle.type = GpuHandle::Type::kFabric;
  if (type == v1::HANDLE_TYPE_CUDA_IPC) handle.type = GpuHandle::Type::kIpc;
  return MapGpuSegment(lease, response.size_bytes(), handle, options.device);
}

// Completes `request`, has `ask` send it, and maps what that gives.
template <typename Request>
std::unique_ptr<Segment> AskAndMap(Connection& connection, const std::shared_ptr<DaemonLink>& link,
                                   Request& request, const OpenOptions& options,
                                   const std::function<Grant()>& ask) {
  request.set_lease_id(connection.holdings().NewLeaseId());
  if (options.device != kHost) request.set_gpu_uuid(DescribeGpu(options.device).uuid);
  Accept(request, true);
  Grant grant = ask();
  const auto lease =
      std::make_shared<DaemonLease>(connection, link, DeclarationOf(request.lease_id(), grant));
  if (grant.response.handle_type() == v1::HANDLE_TYPE_CUDA_IPC) {
    connection.holdings().NeverDeclare(lease->id());
  }
  try {
    return Map(grant, lease, options);
  } catch (const Failure& refusal) {
    // A descriptor is lost with the side socket, and other handles with the daemon.
    if (!link->DaemonLives()) FailHungUp();
    if (grant.response.handle_type() != v1::HANDLE_TYPE_CUDA_FABRIC) throw;
    // The daemon may have an IMEX channel that this process lacks. Asking again under the same id
    // gives the same segment, as a descriptor if the bank has those too.
    Accept(request, false);
    try {
      grant.descriptor = ask().descriptor;
    } catch (const HungUp&) {
      throw;
    } catch (const Failure&) {
      throw refusal;
    }
  }
  return Map(grant, lease, options);
}

}  // namespace

v1::FindBankResponse DaemonSupplier::Describe(std::string_view text, int device) {
  if (text.size() > kMaxBankTextBytes) {
    Fail(Code::kNotFound, "there is no bank {}: names have at most {} bytes", Quote(text),
         kMaxBankNameBytes);
  }
  v1::FindBankRequest request;
  request.set_bank(ValidUtf8(text));
  if (device != kHost) {
    if (const auto node = DescribeGpu(device).numa_node) request.set_numa_node(*node);
  }
  auto response = connection_.Call<v1::FindBankResponse>("FindBank", request);
  if (response.banks().empty()) Fail(Code::kInternal, "mtierd named no bank");
  return response;
}

std::vector<Supplier::Bank> DaemonSupplier::FindBank(std::string_view text, int device) {
  return BanksOf(Describe(text, device).banks());
}

Supplier::Delivery DaemonSupplier::Deliver(const Order& order) {
  const Connection::Current current = connection_.Get();
  const Stale changed({Code::kUnavailable, "mtierd keeps restarting or reloading. See its log"});
  if (current.epoch != order.epoch) throw Stale(changed);
  v1::LeaseRequest request;
  request.set_bank_id(order.bank_id);
  request.set_overflow_limit(order.overflow_limit);
  request.set_least_bytes(order.least_bytes);
  request.set_preferred_bytes(order.preferred_bytes);
  request.set_addressable(order.addressable);
  request.set_for_share(order.for_share);
  const OpenOptions options = {agents_, order.device,
                               order.for_share ? Purpose::kPublishing : Purpose::kBlocks};
  const uint64_t bytes = std::max(order.least_bytes, order.preferred_bytes);
  v1::LeaseResponse response;
  std::unique_ptr<Segment> segment;
  const uint64_t reloads = current.link->reloads();
  try {
    segment = AskAndMap(connection_, current.link, request, options, [&] {
      return Grant{response,
                   current.link->Acquire("Lease", request.lease_id(), bytes, request, response)};
    });
  } catch (const HungUp& hung_up) {
    if (current.link->AwaitClose()) throw Stale(hung_up);
    throw;
  }
  // It may be from a bank that the order knew nothing of.
  if (current.link->reloads() != reloads) throw Stale(changed);
  return {response.bank_id(), std::move(segment)};
}

DaemonSupplier::Attachment DaemonSupplier::Attach(std::string_view name, int device) {
  v1::AttachRequest request;
  request.set_name(std::string(name));
  Attachment got;
  v1::LeaseResponse granted;
  got.segment = connection_.RetryAcrossRestarts([&](const std::shared_ptr<DaemonLink>& link) {
    return AskAndMap(connection_, link, request, {agents_, device, Purpose::kAttached}, [&] {
      PrivateFd descriptor = link->Acquire("Attach", request.lease_id(), 0, request, got.response);
      return Grant{granted = got.response.segment(), std::move(descriptor), &got.response.share()};
    });
  });
  got.bank = BankOf(granted.bank_id(), KindThatGives(granted.handle_type()), granted.bank());
  return got;
}

v1::ListSharesResponse DaemonSupplier::FindShare(const std::string& name) {
  v1::ListSharesRequest named;
  named.set_name(name);
  return connection_.Call<v1::ListSharesResponse>("ListShares", named);
}

void DaemonSupplier::CheckPublishable(const Segment& segment, const std::string& name) {
  if (segment.lease()->Watch()()) return;
  connection_.Get();  // so that the caller's next try finds a daemon
  FailRestarted(name);
}

uint64_t DaemonSupplier::Publish(std::unique_ptr<Segment> segment, v1::PublishRequest& request) {
  // Releasing it afterwards ends the lease if this fails, and does nothing if it succeeds.
  const auto lease = std::static_pointer_cast<DaemonLease>(segment->lease());
  connection_.holdings().NeverDeclare(lease->id());
  const uint64_t bytes = segment->size();
  segment->Seal();
  segment.reset();
  request.set_lease_id(lease->id());
  request.set_version_id(RandomId());
  std::shared_ptr<DaemonLink> link = lease->link();
  uint64_t version = 0;
  try {
    if (!link) FailHungUp();
    version = link->Call<v1::PublishResponse>("Publish", request, bytes).share().version();
  } catch (const HungUp&) {
    if (link && !link->AwaitClose()) throw;
    // A restart has cut the call short, perhaps after it took effect.
    const v1::ListSharesResponse found = FindShare(request.name());
    if (found.shares().empty() || found.shares(0).version_id() != request.version_id()) {
      FailRestarted(request.name());
    }
    version = found.shares(0).version();
  }
  if (request.transient()) {
    connection_.holdings().Keep(request.name(), request.version_id(), link);
    if (!link || !link->open()) connection_.Wake();
  } else {
    connection_.holdings().StopKeeping(request.name());
  }
  return version;
}

void DaemonSupplier::Unpublish(const std::string& name) {
  v1::UnpublishRequest request;
  request.set_name(name);
  int tries = 0;
  try {
    connection_.RetryAcrossRestarts([&](const std::shared_ptr<DaemonLink>& link) {
      ++tries;
      link->Call<v1::UnpublishResponse>("Unpublish", request);
    });
  } catch (const Failure& failure) {
    // The try that a restart cut short has removed it.
    if (tries < 2 || failure.code() != Code::kNotFound) throw;
  }
  connection_.holdings().StopKeeping(name);
}

}  // namespace mtier::client
