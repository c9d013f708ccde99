#include "daemon/banks/disk/disk_bank.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <csignal>

#include "common/checksums.h"
#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "daemon/banks/disk/file_segment.h"
#include "daemon/banks/disk/share_file.h"

namespace mtier::daemon {
namespace {

// Leases leave this much of a file system free, for shares' records and for other programs.
constexpr uint64_t kSparePart = 100;
constexpr uint64_t kMostSpareBytes = kGiB;

uint64_t Room(const Directory::Space& space) {
  const uint64_t spare = std::min(space.total / kSparePart, kMostSpareBytes);
  return RoundDown(space.free - std::min(space.free, spare), kPageBytes);
}

class DiskBank final : public Bank {
 public:
  DiskBank(const Table& settings, BankRole role)
      : directory_(settings.Get("path", ""), role),
        facts_{.kind = v1::BANK_KIND_DISK,
               .most_capacity = std::min(directory_.space().total, kMaxBytes),
               .granularity = kPageBytes,
               .handle_types = {v1::HANDLE_TYPE_FILE},
               .addressable = false} {
    facts_.capacity = Measure(settings.Get("size", "25%"));
  }

  const BankFacts& facts() const override { return facts_; }
  bool ReachableFrom(const std::string&) const override { return true; }

  void Start() override {
    std::signal(SIGXFSZ, SIG_IGN);  // a file past ulimit -f is then an error
    directory_.Open();
    try {
      directory_.Probe();
    } catch (const Failure& failure) {
      // The first lease tries again.
      if (failure.code() != Code::kOutOfMemory) throw;
    }
  }

  void UndoStart() noexcept override { directory_.RemoveIfCreated(); }

  std::vector<StoredShare> Recover() override {
    std::vector<StoredShare> found;
    if (!directory_.locked() && !LockIfNeeded()) return found;
    for (const std::string& name : directory_.List()) {
      if (!IsShareFileName(name)) continue;
      StoredShare& share = found.emplace_back(StoredShare{.label = name});
      ShareFile file;
      try {
        file = Read(name);
      } catch (const Failure& failure) {
        share.damage = fmt::format("{}: {}", Printable(directory_.PathOf(name)), failure.what());
      }
      share.record = std::move(file.record);
      share.size = file.size;
      share.segment = std::make_shared<FileSegment>(directory_, name, file.checksum);
    }
    return found;
  }

  std::string WhySharesAreHidden() const override { return why_hidden_; }

  std::unique_ptr<Segment> Create(uint64_t size, const SegmentRequest&) override {
    // An allocation that fails fills the file system first, to the harm of all who write there.
    const Directory::Space space = directory_.space();
    if (size > Room(space)) {
      Fail(Code::kOutOfMemory,
           "the file system of {} is full: it has room for {} more, and a segment takes {}. Remove "
           "files there",
           Quote(directory_.path()), FormatSize(Room(space)), FormatSize(size));
    }
    return std::make_unique<FileSegment>(directory_, size);
  }

  uint64_t Measure(const Setting& size) const override {
    return ReadCapacity(size, kPageBytes, std::min(directory_.space().total, kMaxBytes),
                        "of the file system of " + Quote(directory_.path()));
  }

  void Describe(v1::Bank& bank) const override {
    const Directory::Space space = directory_.space();
    bank.set_available_bytes(std::min(bank.available_bytes(), Room(space)));
    bank.set_detail(fmt::format("files in {}{}", Printable(directory_.path()),
                                space.in_memory ? ", on tmpfs: in RAM, and lost at a reboot" : ""));
    const FeatureErrors errors = directory_.feature_errors().value_or(FeatureErrors());
    const auto add = [&bank](int error, std::string_view instead, std::string_view refused) {
      if (error == 0) return;
      bank.add_fallbacks(
          fmt::format("{}, since {} is refused ({})", instead, refused, ErrnoText(error)));
    };
    add(errors.direct, "the page cache", "O_DIRECT");
    add(errors.tmpfile, "files with temporary names", "O_TMPFILE");
    add(errors.fallocate, "writes of zeros to allocate", "fallocate");
    add(errors.leases, "flock to tell that a publisher has finished", "F_SETLEASE");
  }

 private:
  // For a temporary daemon. Without O_TMPFILE a file needs its name from the start.
  bool LockIfNeeded() {
    const bool has_shares = HoldsShares(directory_.path());
    if (!has_shares && directory_.feature_errors().value_or(FeatureErrors()).tmpfile == 0)
      return false;
    if (directory_.Lock()) return true;
    if (has_shares) {
      why_hidden_ = fmt::format("another run is using the shares in {}", Quote(directory_.path()));
      spdlog::warn("{}, so this run cannot see them", why_hidden_);
    }
    return false;
  }

  ShareFile Read(const std::string& name) const {
    const Fd found = directory_.Find(name);
    struct stat status {};
    if (fstat(found.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
      Fail(Code::kDataLoss, "it is not a plain file");
    }
    // In a directory that others can write to, they could otherwise publish as any user.
    if (!directory_.Trusts(status.st_uid)) {
      Fail(Code::kDataLoss, "it belongs to uid {}, and not to mtierd's user", status.st_uid);
    }
    const Fd opened = Reopen(found, O_RDONLY);
    if (!opened) FailErrno(errno, "open it");
    ShareFile file = ReadRecord(opened);
    if (ShareFileName(file.record.uid, file.record.name) != name) {
      Fail(Code::kDataLoss, "it holds another share than its name says");
    }
    return file;
  }

  Directory directory_;
  BankFacts facts_;
  std::string why_hidden_;
};

}  // namespace

bool HoldsShares(const std::string& directory) {
  std::error_code error;
  for (std::filesystem::directory_iterator next(directory, error), end; next != end;
       next.increment(error)) {
    if (IsShareFileName(next->path().filename().native())) return true;
  }
  return false;
}

std::unique_ptr<Bank> OpenDiskBank(const Table& settings, BankRole role) {
  return std::make_unique<DiskBank>(settings, role);
}

}  // namespace mtier::daemon
