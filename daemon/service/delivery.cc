#include "daemon/service/delivery.h"

#include <algorithm>

#include "common/failure.h"
#include "common/gpu_uuid.h"
#include "common/unix_socket.h"
#include "mtier/v1/side.pb.h"

namespace mtier::daemon {

void Delivery::Validate() const {
  if (lease_ == 0) Fail(Code::kInvalidArgument, "lease_id is 0. Choose another");
  if (!gpu_uuid_.empty() && gpu_uuid_.size() != kGpuUuidBytes) {
    Fail(Code::kInvalidArgument, "gpu_uuid has {} bytes. Send {}, or none", gpu_uuid_.size(),
         kGpuUuidBytes);
  }
  if (accepted_.empty()) {
    Fail(Code::kInvalidArgument, "accepted_handles is empty. Name at least one handle type");
  }
}

std::optional<v1::HandleType> Delivery::AgreeOnHandle(const Bank& bank) const {
  const auto& offered = bank.facts().handle_types;
  const auto found =
      std::find_first_of(offered.begin(), offered.end(), accepted_.begin(), accepted_.end());
  return found == offered.end() ? std::nullopt : std::optional(*found);
}

std::string Delivery::Mismatch(const Bank& bank) const {
  if (!AgreeOnHandle(bank)) {
    return fmt::format("it gives {}, which this client cannot use",
                       v1::HandleType_Name(bank.facts().handle_types.back()));
  }
  if (!gpu_uuid_.empty() && !bank.ReachableFrom(gpu_uuid_)) {
    return fmt::format("{} has no peer access to its GPU (see nvidia-smi topo -m)",
                       FormatGpuUuid(gpu_uuid_));
  }
  return "";
}

v1::LeaseResponse Delivery::Send(const Catalog& catalog, const Ledger::Entry& entry,
                                 const Segment& segment, const Fd& socket) const {
  const Bank& bank = catalog.bank(entry.bank);
  std::optional<v1::HandleType> type = segment.sole_handle_type();
  if (type && std::find(accepted_.begin(), accepted_.end(), *type) == accepted_.end()) {
    Fail(Code::kUnsupported, "since mtierd restarted, this share has only a {}. Accept that",
         v1::HandleType_Name(*type));
  }
  if (!type) type = AgreeOnHandle(bank);
  if (!type) Fail(Code::kInvalidArgument, "accepted_handles differs from the first request's");
  Handle handle = segment.Export(*type);
  if (handle.descriptor) {
    v1::DaemonPacket packet;
    packet.mutable_lease_descriptor()->set_lease_id(lease_);
    if (const int error =
            SendPacket(socket.get(), packet.SerializeAsString(), handle.descriptor.get())) {
      Fail(Code::kUnavailable, "cannot send the descriptor ({}). Keep reading the side socket",
           ErrnoText(error));
    }
  }
  v1::LeaseResponse response;
  response.set_bank_id(entry.bank);
  response.set_bank(catalog.name(entry.bank));
  response.set_size_bytes(entry.size);
  response.set_handle_type(*type);
  response.set_handle(std::move(handle.bytes));
  response.set_gpu_uuid(bank.facts().gpu_uuid);
  return response;
}

}  // namespace mtier::daemon
