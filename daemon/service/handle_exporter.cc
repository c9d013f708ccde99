#include "daemon/service/handle_exporter.h"

#include <algorithm>

#include "common/failure.h"
#include "common/gpu_uuid.h"

namespace mtier::daemon {

void HandleExporter::Validate() const {
  if (lease_ == 0) Fail(Code::kInvalidArgument, "lease_id is 0. Choose another");
  if (!gpu_uuid_.empty() && gpu_uuid_.size() != kGpuUuidBytes) {
    Fail(Code::kInvalidArgument, "gpu_uuid has {} bytes. Send {}, or none", gpu_uuid_.size(),
         kGpuUuidBytes);
  }
  if (accepted_.empty()) {
    Fail(Code::kInvalidArgument, "accepted_handles is empty. Name at least one handle type");
  }
}

std::optional<v1::HandleType> HandleExporter::AgreeOnHandle(const Bank& bank) const {
  const auto& offered = bank.facts().handle_types;
  const auto found =
      std::find_first_of(offered.begin(), offered.end(), accepted_.begin(), accepted_.end());
  return found == offered.end() ? std::nullopt : std::optional(*found);
}

std::string HandleExporter::Mismatch(const Bank& bank) const {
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

v1::LeaseResponse HandleExporter::Export(const Catalog& catalog, const BankSegment& held,
                                         ClientChannel& channel) const {
  const Bank& bank = catalog.bank(held.bank);
  std::optional<v1::HandleType> type = held.segment->sole_handle_type();
  if (type && std::find(accepted_.begin(), accepted_.end(), *type) == accepted_.end()) {
    Fail(Code::kUnsupported, "since mtierd restarted, this share has only a {}. Accept that",
         v1::HandleType_Name(*type));
  }
  if (!type) type = AgreeOnHandle(bank);
  if (!type) Fail(Code::kInvalidArgument, "accepted_handles differs from the first request's");
  Handle handle = held.segment->Export(*type);
  if (handle.descriptor) channel.SendDescriptor(lease_, std::move(handle.descriptor));
  v1::LeaseResponse response;
  response.set_bank_id(held.bank);
  response.set_bank(catalog.name(held.bank));
  response.set_size_bytes(held.size);
  response.set_handle_type(*type);
  response.set_handle(std::move(handle.bytes));
  response.set_gpu_uuid(bank.facts().gpu_uuid);
  return response;
}

}  // namespace mtier::daemon
