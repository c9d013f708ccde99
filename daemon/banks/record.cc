#include "daemon/banks/record.h"

#include <sstream>

#include "common/failure.h"

namespace mtier::daemon {
namespace {

constexpr uint32_t kFormatVersion = 1;

Gids DecodeGroups(const std::string& text) {
  Gids gids;
  std::istringstream stream(text);
  for (uint32_t gid = 0; stream >> gid; stream.ignore()) gids.push_back(gid);
  return gids;
}

}  // namespace

std::string EncodeGroups(const Gids& gids) {
  std::string text;
  for (const uint32_t gid : gids) text += fmt::format("{}:", gid);
  return text;
}

v1::ShareRecord Encode(const ShareRecord& record, uint64_t size) {
  v1::ShareRecord message;
  message.set_format_version(kFormatVersion);
  message.set_name(record.name);
  message.set_uid(record.uid);
  message.set_is_public(record.is_public);
  message.set_size_bytes(size);
  message.set_serial(record.serial);
  message.set_manifest(*record.manifest);
  message.set_version_id(record.version_id);
  message.set_replaced_version_id(record.replaced_version_id);
  message.set_bank(record.bank);
  message.set_allow_groups(EncodeGroups(record.allow_groups));
  return message;
}

ShareRecord Decode(v1::ShareRecord& message) {
  if (message.format_version() != kFormatVersion) {
    Fail(Code::kDataLoss, "it has format version {}, and this mtierd reads only version {}",
         message.format_version(), kFormatVersion);
  }
  return {.uid = message.uid(),
          .name = message.name(),
          .manifest = std::make_shared<std::string>(std::move(*message.mutable_manifest())),
          .is_public = message.is_public(),
          .serial = message.serial(),
          .version_id = message.version_id() != 0 ? message.version_id() : message.serial(),
          .replaced_version_id = message.replaced_version_id(),
          .bank = message.bank(),
          .allow_groups = DecodeGroups(message.allow_groups())};
}

}  // namespace mtier::daemon
