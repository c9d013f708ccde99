#include "daemon/banks/record.h"

#include "common/failure.h"

namespace mtier::daemon {
namespace {

constexpr uint32_t kFormatVersion = 1;

}  // namespace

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
          .replaced_version_id = message.replaced_version_id()};
}

}  // namespace mtier::daemon
