// The operations on one file that not every file system supports.
#pragma once

#include <cstdint>

#include "daemon/banks/file_locks.h"

namespace mtier::daemon {

/// The errno with which a file system refuses each of these, or 0.
struct FeatureErrors {
  int tmpfile = 0;
  int direct = 0;
  int fallocate = 0;
  int leases = 0;
  int extent_map = 0;
};

/// Tries all but O_TMPFILE on an empty file, which is open only for reading.
FeatureErrors ProbeFeatures(const Fd& file);

/// Gives a file that ends at `offset` `length` more bytes of real blocks, which read as zeros.
/// Throws Failure.
void Allocate(const Fd& file, uint64_t offset, uint64_t length, const FeatureErrors& errors);

/// Takes a read lease and gives it back. Returns 0 if no process has the file open for writing,
/// EAGAIN if one has, or another errno.
int TryReadLease(const Fd& file);

}  // namespace mtier::daemon
