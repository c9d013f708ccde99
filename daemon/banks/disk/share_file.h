// The format of a share's file, which docs/disk-format.md describes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/fd.h"
#include "daemon/banks/bank.h"

namespace mtier::daemon {

/// The same in every bank, and with none of the user's text in it.
std::string ShareFileName(uint32_t uid, std::string_view name);
bool IsShareFileName(std::string_view name);

/// Ends the file with the record, after a segment of `size`, and syncs all of it.
/// Returns the record's checksum. Throws Failure.
uint64_t WriteRecord(const Fd& file, uint64_t size, const ShareRecord& record);

struct ShareFile {
  ShareRecord record;
  uint64_t size = 0;  // of the segment
  uint64_t checksum = 0;
};

/// Both throw Failure with kDataLoss and the bare reason, such as "its record is damaged".
ShareFile ReadRecord(const Fd& file);
/// Reads only the footer. The checksum tells one version of a share from another.
uint64_t ReadChecksum(const Fd& file);

}  // namespace mtier::daemon
