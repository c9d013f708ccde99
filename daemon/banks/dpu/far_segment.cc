#include "daemon/banks/dpu/far_segment.h"

#include "common/checksums.h"
#include "common/protocol.h"
#include "common/random.h"

namespace mtier::daemon {

FarSegment::FarSegment(AgentPeer& link, std::string boot_id, const Lessee& lessee, v1::Ticket terms)
    : link_(link),
      boot_id_(std::move(boot_id)),
      holder_(link.HolderOf(lessee)),
      terms_(std::move(terms)) {
  terms_.set_holder_id(holder_.id());
  terms_.set_holder_key(link.KeyOf(holder_));
  terms_.set_lease_id(RandomId());
}

v1::AgentRequest FarSegment::NewRequest() const {
  v1::AgentRequest request;
  *request.mutable_holder() = holder_;
  return request;
}

void FarSegment::Granted(uint64_t size, uint64_t least) {
  if (size < least || size > kMaxBytes || size % kPageBytes != 0) {
    Fail(Code::kInternal,
         "agent {} gave {} bytes where whole pages of at least {} were due. Install matching "
         "versions of mtierd",
         link_.address(), size, least);
  }
  size_ = size;
}

void FarSegment::Release() {
  if (owned_.exchange(false)) link_.Release(holder_, id(), size_ == 0);
}

Handle FarSegment::Export(v1::HandleType) const {
  v1::Ticket ticket = terms_;
  ticket.set_size_bytes(size_);
  return {.bytes = ticket.SerializeAsString()};
}

}  // namespace mtier::daemon
