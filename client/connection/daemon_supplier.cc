#include "client/connection/daemon_supplier.h"

#include <cerrno>

#include "client/arena/file_store.h"
#include "client/arena/gpu.h"
#include "client/arena/host_segment.h"
#include "client/arena/staged_segment.h"
#include "common/protocol.h"
#include "common/text.h"

namespace mtier::client {
namespace {

using Purpose = StagedSegment::Purpose;

// Generous, since the daemon ignores spaces around a name.
constexpr size_t kMaxBankTextBytes = 4 * kMaxBankNameBytes;

class DaemonLease final : public Lease {
 public:
  DaemonLease(const std::shared_ptr<Link>& link, uint64_t id) : link_(link), id_(id) {}
  ~DaemonLease() override {
    if (const auto link = link_.lock()) link->Release(id_);
  }

  DaemonWatch Watch() const override {
    return [weak = link_] {
      const auto link = weak.lock();
      return link && link->DaemonLives();
    };
  }

  uint64_t id() const { return id_; }
  std::shared_ptr<Link> link() const { return link_.lock(); }

 private:
  std::weak_ptr<Link> link_;
  uint64_t id_;
};

struct Grant {
  const v1::LeaseResponse& response;
  PrivateFd descriptor;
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

Supplier::Bank BankOf(uint32_t id, v1::BankKind kind, const std::string& name) {
  return {id, kind, name, kind == v1::BANK_KIND_HOST || kind == v1::BANK_KIND_GPU};
}

v1::BankKind KindThatGives(v1::HandleType type) {
  if (type == v1::HANDLE_TYPE_MEMFD) return v1::BANK_KIND_HOST;
  if (type == v1::HANDLE_TYPE_FILE) return v1::BANK_KIND_DISK;
  return type == v1::HANDLE_TYPE_TICKET ? v1::BANK_KIND_DPU : v1::BANK_KIND_GPU;
}

// How a segment is to be opened.
struct Use {
  Agents& agents;
  int device;
  Purpose purpose;
};

std::unique_ptr<Segment> Redeem(const v1::LeaseResponse& response,
                                const std::shared_ptr<Lease>& lease, const Use& use) {
  v1::Ticket ticket;
  if (!ticket.ParseFromString(response.handle()) || ticket.size_bytes() > kMaxBytes) {
    Fail(Code::kInternal, "mtierd's ticket cannot be read. Install matching versions");
  }
  return std::make_unique<StagedSegment>(lease, ticket.size_bytes(), use.purpose,
                                         use.agents.Redeem(ticket, response.bank_id()));
}

std::unique_ptr<Segment> Map(Grant& grant, const std::shared_ptr<Lease>& lease, const Use& use) {
  const Access access = use.purpose == Purpose::kAttached ? Access::kReadOnly : Access::kWritable;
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
    return std::make_unique<StagedSegment>(lease, response.size_bytes(), use.purpose,
                                           NewFileStore(std::move(descriptor), response.bank_id()));
  }
  if (type == v1::HANDLE_TYPE_TICKET) return Redeem(response, lease, use);
  GpuHandle handle{.descriptor = descriptor.get(),
                   .bytes = response.handle(),
                   .gpu_uuid = response.gpu_uuid(),
                   .access = access};
  if (type == v1::HANDLE_TYPE_CUDA_FABRIC) handle.type = GpuHandle::Type::kFabric;
  if (type == v1::HANDLE_TYPE_CUDA_IPC) handle.type = GpuHandle::Type::kIpc;
  return MapGpuSegment(lease, response.size_bytes(), handle, use.device);
}

// Completes `request`, has `ask` send it, and maps what that gives.
template <typename Request>
std::unique_ptr<Segment> AskAndMap(const std::shared_ptr<Link>& link, Request& request,
                                   const Use& use, const std::function<Grant()>& ask) {
  request.set_lease_id(link->NewLeaseId());
  if (use.device != kHost) request.set_gpu_uuid(DescribeGpu(use.device).uuid);
  Accept(request, true);
  Grant grant = ask();
  const auto lease = std::make_shared<DaemonLease>(link, request.lease_id());
  try {
    return Map(grant, lease, use);
  } catch (const Failure& refusal) {
    if (grant.response.handle_type() != v1::HANDLE_TYPE_CUDA_FABRIC) throw;
    // The daemon may have an IMEX channel that this process lacks. Asking again under the same id
    // gives the same segment, as a descriptor if the bank has those too.
    Accept(request, false);
    try {
      grant.descriptor = ask().descriptor;
    } catch (const Failure&) {
      throw refusal;
    }
  }
  return Map(grant, lease, use);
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
  auto response = connection_.Get().link->Call<v1::FindBankResponse>("FindBank", request);
  if (response.banks().empty()) Fail(Code::kInternal, "mtierd named no bank");
  return response;
}

std::vector<Supplier::Bank> DaemonSupplier::FindBank(std::string_view text, int device) {
  const v1::FindBankResponse response = Describe(text, device);
  std::vector<Bank> banks;
  for (const v1::Bank& bank : response.banks()) {
    banks.push_back(BankOf(bank.id(), bank.kind(), bank.name()));
  }
  return banks;
}

Supplier::Delivery DaemonSupplier::Deliver(const Order& order) {
  const Connection::Current current = connection_.Get();
  if (current.epoch != order.epoch) FailHungUp();
  v1::LeaseRequest request;
  request.set_bank_id(order.bank_id);
  request.set_overflow_limit(order.overflow_limit);
  request.set_least_bytes(order.least_bytes);
  request.set_preferred_bytes(order.preferred_bytes);
  request.set_addressable(order.addressable);
  request.set_for_share(order.for_share);
  const Use use = {agents_, order.device,
                   order.for_share ? Purpose::kPublishing : Purpose::kBlocks};
  const uint64_t bytes = std::max(order.least_bytes, order.preferred_bytes);
  v1::LeaseResponse response;
  auto segment = AskAndMap(current.link, request, use, [&] {
    return Grant{response,
                 current.link->Acquire("Lease", request.lease_id(), bytes, request, response)};
  });
  return {response.bank_id(), std::move(segment)};
}

DaemonSupplier::Attachment DaemonSupplier::Attach(std::string_view name, int device) {
  const std::shared_ptr<Link> link = connection_.Get().link;
  v1::AttachRequest request;
  request.set_name(std::string(name));
  Attachment got;
  v1::LeaseResponse granted;
  got.segment = AskAndMap(link, request, {agents_, device, Purpose::kAttached}, [&] {
    PrivateFd descriptor = link->Acquire("Attach", request.lease_id(), 0, request, got.response);
    return Grant{granted = got.response.segment(), std::move(descriptor)};
  });
  got.bank =
      BankOf(granted.bank_id(), KindThatGives(granted.handle_type()), got.response.share().bank());
  return got;
}

void DaemonSupplier::Publish(std::unique_ptr<Segment> segment, v1::PublishRequest& request) {
  // Releasing it afterwards ends the lease if this fails, and does nothing if it succeeds.
  const auto lease = std::static_pointer_cast<DaemonLease>(segment->lease());
  const std::shared_ptr<Link> link = lease->link();
  if (!link || !link->DaemonLives()) FailHungUp();
  const uint64_t bytes = segment->size();
  segment->Seal();
  segment.reset();
  request.set_lease_id(lease->id());
  link->Call<v1::PublishResponse>("Publish", request, bytes);
}

}  // namespace mtier::client
