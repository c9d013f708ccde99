#include "client/connection/daemon_supplier.h"

#include <cerrno>

#include "client/arena/gpu.h"
#include "client/arena/host_segment.h"
#include "common/protocol.h"
#include "common/text.h"

namespace mtier::client {
namespace {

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

 private:
  std::weak_ptr<Link> link_;
  uint64_t id_;
};

void Accept(v1::LeaseRequest& request, bool fabric) {
  request.clear_accepted_handles();
  for (const auto type :
       {v1::HANDLE_TYPE_MEMFD, v1::HANDLE_TYPE_CUDA_FD, v1::HANDLE_TYPE_CUDA_IPC}) {
    request.add_accepted_handles(type);
  }
  if (fabric) request.add_accepted_handles(v1::HANDLE_TYPE_CUDA_FABRIC);
}

std::unique_ptr<Segment> Map(Link::Grant& grant, const std::shared_ptr<Lease>& lease, int device) {
  const v1::LeaseResponse& response = grant.response;
  const v1::HandleType type = response.handle_type();
  // At the limit, the kernel delivers the packet and drops its descriptor.
  if ((type == v1::HANDLE_TYPE_MEMFD || type == v1::HANDLE_TYPE_CUDA_FD) && !grant.descriptor) {
    FailErrno(EMFILE, "receive a segment");
  }
  // Closed before the lease can end, so that the daemon finds the segment unused.
  PrivateFd descriptor = std::move(grant.descriptor);
  if (type == v1::HANDLE_TYPE_MEMFD) {
    return MapHostSegment(lease, response.size_bytes(), std::move(descriptor));
  }
  GpuHandle handle{
      .descriptor = descriptor.get(), .bytes = response.handle(), .gpu_uuid = response.gpu_uuid()};
  if (type == v1::HANDLE_TYPE_CUDA_FABRIC) handle.type = GpuHandle::Type::kFabric;
  if (type == v1::HANDLE_TYPE_CUDA_IPC) handle.type = GpuHandle::Type::kIpc;
  return MapGpuSegment(lease, response.size_bytes(), handle, device);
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
    banks.push_back({bank.id(), bank.kind(), bank.name()});
  }
  return banks;
}

Supplier::Delivery DaemonSupplier::Deliver(const Order& order) {
  const auto [link, epoch] = connection_.Get();
  if (epoch != order.epoch) FailHungUp();
  v1::LeaseRequest request;
  request.set_lease_id(link->NewLeaseId());
  request.set_bank_id(order.bank_id);
  request.set_overflow_limit(order.overflow_limit);
  request.set_least_bytes(order.least_bytes);
  request.set_preferred_bytes(order.preferred_bytes);
  if (order.device != kHost) request.set_gpu_uuid(DescribeGpu(order.device).uuid);
  Accept(request, true);

  Link::Grant grant = link->Lease(request);
  const uint32_t bank_id = grant.response.bank_id();
  const auto lease = std::make_shared<DaemonLease>(link, request.lease_id());
  try {
    return {bank_id, Map(grant, lease, order.device)};
  } catch (const Failure& refusal) {
    if (grant.response.handle_type() != v1::HANDLE_TYPE_CUDA_FABRIC) throw;
    // The daemon may have an IMEX channel that this process lacks. Asking again under the same id
    // gives the same segment, as a descriptor if the bank has those too.
    Accept(request, false);
    try {
      grant = link->Lease(request);
    } catch (const Failure&) {
      throw refusal;
    }
  }
  return {bank_id, Map(grant, lease, order.device)};
}

}  // namespace mtier::client
