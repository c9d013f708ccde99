#include "daemon/banks/disk/share_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <gnutls/crypto.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>

#include "common/checksums.h"
#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "daemon/banks/record.h"

namespace mtier::daemon {
namespace {

constexpr uint64_t kMaxRecordBytes = kMaxManifestBytes + kMiB;
constexpr size_t kSha256Bytes = 32;
constexpr std::string_view kSuffix = ".share";
constexpr std::array<char, 8> kMagic = {'m', 't', 'i', 'e', 'r', 's', 'h', 'r'};

// The last bytes of the file, in every version.
struct Footer {
  uint64_t record_bytes = 0;
  uint64_t checksum = 0;
  std::array<char, 8> magic = kMagic;
};
static_assert(sizeof(Footer) == 24);

[[noreturn]] void FailReading(int error) {
  Fail(Code::kDataLoss, "it cannot be read ({})", ErrnoText(error));
}

[[noreturn]] void FailWriting(int error) {
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) {
    Fail(Code::kOutOfMemory, "cannot store the share: {}. Make room on the bank's file system",
         ErrnoText(error));
  }
  Fail(Code::kDataLoss, "cannot store the share: {}. See dmesg for the state of the drive",
       ErrnoText(error));
}

void ReadAt(const Fd& file, uint64_t offset, std::span<std::byte> to) {
  while (!to.empty()) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(pread(file.get(), to.data(), to.size(), static_cast<off_t>(offset)));
    if (got <= 0) FailReading(got < 0 ? errno : ENODATA);
    offset += got;
    to = to.subspan(got);
  }
}

// Returns the footer and its offset.
std::pair<Footer, uint64_t> ReadFooter(const Fd& file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) FailReading(errno);
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_RANDOM);
  const auto size = static_cast<uint64_t>(status.st_size);
  Footer footer{.magic = {}};
  if (size >= sizeof footer) {
    ReadAt(file, size - sizeof footer, std::as_writable_bytes(std::span(&footer, 1)));
  }
  if (footer.magic != kMagic) Fail(Code::kDataLoss, "it is cut short, or its end is damaged");
  return {footer, size - sizeof footer};
}

}  // namespace

std::string ShareFileName(uint32_t uid, std::string_view name) {
  std::array<unsigned char, kSha256Bytes> digest{};
  if (gnutls_hash_fast(GNUTLS_DIG_SHA256, name.data(), name.size(), digest.data()) != 0) {
    Fail(Code::kInternal, "cannot name a share's file: GnuTLS refuses SHA-256");
  }
  return fmt::format("{}-{:02x}{}", uid, fmt::join(digest, ""), kSuffix);
}

bool IsShareFileName(std::string_view name) {
  const size_t dash = name.find_first_not_of("0123456789");
  if (dash == 0 || !name.ends_with(kSuffix) || name[dash] != '-') return false;
  const std::string_view digest = name.substr(dash + 1, name.size() - kSuffix.size() - dash - 1);
  return digest.size() == 2 * kSha256Bytes &&
         digest.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

uint64_t WriteRecord(const Fd& file, uint64_t size, const ShareRecord& record) {
  std::string tail = Encode(record, size).SerializeAsString();
  const Footer footer{.record_bytes = tail.size(), .checksum = Hash(tail)};
  tail.append(reinterpret_cast<const char*>(&footer), sizeof footer);

  // The publisher, or an earlier attempt, may have made the file longer.
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0) FailWriting(errno);
  for (size_t done = 0; done < tail.size();) {
    const ssize_t put = TEMP_FAILURE_RETRY(pwrite(
        file.get(), tail.data() + done, tail.size() - done, static_cast<off_t>(size + done)));
    if (put <= 0) FailWriting(put < 0 ? errno : EIO);
    done += put;
  }
  if (fsync(file.get()) != 0) FailWriting(errno);
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  return footer.checksum;
}

ShareFile ReadRecord(const Fd& file) {
  const auto [footer, end] = ReadFooter(file);
  if (footer.record_bytes > std::min(end, kMaxRecordBytes)) {
    Fail(Code::kDataLoss, "its end is damaged");
  }
  const uint64_t size = end - footer.record_bytes;
  std::string bytes(footer.record_bytes, '\0');
  ReadAt(file, size, std::as_writable_bytes(std::span(bytes)));
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  v1::ShareRecord message;
  if (Hash(bytes) != footer.checksum || !message.ParseFromString(bytes)) {
    Fail(Code::kDataLoss, "its record is damaged");
  }
  ShareRecord record = Decode(message);
  if (message.size_bytes() != size || size == 0 || size % kPageBytes != 0) {
    Fail(Code::kDataLoss, "it has {} bytes of data, and its record says {}", size,
         message.size_bytes());
  }
  return {std::move(record), size, footer.checksum};
}

uint64_t ReadChecksum(const Fd& file) { return ReadFooter(file).first.checksum; }

}  // namespace mtier::daemon
