// A share's record as it is stored, in a file or with systemd.
#pragma once

#include "daemon/banks/bank.h"
#include "mtier/v1/share_file.pb.h"

namespace mtier::daemon {

v1::ShareRecord Encode(const ShareRecord& record, uint64_t size);

/// As ShareRecord.allow_groups has them.
std::string EncodeGroups(const Gids& gids);

/// Takes the manifest out of `message`. Throws Failure for a version that it does not know.
ShareRecord Decode(v1::ShareRecord& message);

}  // namespace mtier::daemon
