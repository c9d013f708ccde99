#include "daemon/systemd/descriptor_store.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <filesystem>
#include <map>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "daemon/banks/record.h"

namespace mtier::daemon {
namespace {

constexpr char kLabelName[] = "mtier-label";
constexpr uint64_t kMaxLabelBytes = kMaxManifestBytes + kMiB;
constexpr std::array kDescriptorTypes = {v1::HANDLE_TYPE_MEMFD, v1::HANDLE_TYPE_FILE,
                                         v1::HANDLE_TYPE_CUDA_FD};

std::string SlotName(size_t number) {
  constexpr int kBase = 36;
  std::array<char, 16> digits{};
  return {digits.begin(), std::to_chars(digits.begin(), digits.end(), number, kBase).ptr};
}

bool IsLabel(const Fd& descriptor) {
  std::error_code ignored;
  return std::filesystem::read_symlink(ProcPath(descriptor), ignored)
      .native()
      .starts_with(fmt::format("/memfd:{} ", kLabelName));
}

Fd WriteLabel(const DescriptorStore::Label& label) {
  v1::KeptShare message;
  *message.mutable_record() = Encode(label.record, label.size);
  message.set_bank(label.record.bank);
  message.set_kind(label.kind);
  message.set_handle_type(label.handle_type);
  message.set_gpu_uuid(label.gpu_uuid);
  message.set_transient(label.transient);
  Fd memfd(memfd_create(kLabelName, MFD_CLOEXEC));
  if (!memfd || fchmod(memfd.get(), 0600) != 0 || !message.SerializeToFileDescriptor(memfd.get())) {
    FailErrno(errno, "write down a share for systemd");
  }
  return memfd;
}

DescriptorStore::Label ReadLabel(const Fd& memfd) {
  const off_t size = lseek(memfd.get(), 0, SEEK_END);
  v1::KeptShare message;
  if (size < 0 || static_cast<uint64_t>(size) > kMaxLabelBytes ||
      lseek(memfd.get(), 0, SEEK_SET) != 0 || !message.ParseFromFileDescriptor(memfd.get())) {
    Fail(Code::kDataLoss, "its record cannot be read");
  }
  const auto type = static_cast<v1::HandleType>(message.handle_type());
  if (std::ranges::count(kDescriptorTypes, type) == 0) {
    Fail(Code::kDataLoss, "it has a kind of handle that this mtierd does not know");
  }
  message.mutable_record()->set_bank(message.bank());
  return {.record = Decode(*message.mutable_record()),
          .size = message.record().size_bytes(),
          .transient = message.transient(),
          .kind = static_cast<v1::BankKind>(message.kind()),
          .handle_type = type,
          .gpu_uuid = message.gpu_uuid()};
}

}  // namespace

// Being destroyed takes nothing out, since that is also how the daemon stops.
class DescriptorStore::KeptSegment final : public Segment {
 public:
  KeptSegment(DescriptorStore& store, std::shared_ptr<Segment> segment, Place place,
              const ShareRecord& record)
      : store_(store),
        segment_(std::move(segment)),
        slot_(std::move(place.slot)),
        label_(record.is_public ? std::move(place.label) : Fd()),
        groups_(record.allow_groups) {}

  Handle Export(v1::HandleType type) const override { return segment_->Export(type); }
  std::optional<v1::HandleType> sole_handle_type() const override {
    return segment_->sole_handle_type();
  }
  // Also until systemd has closed its copy, so that it is never systemd that frees the memory.
  bool InUse() const override { return segment_->InUse(); }

  void Unstore() override {
    const MutexLock lock(mutex_);
    if (!slot_.empty()) store_.Remove(slot_);
    slot_.clear();
  }

  // One short write, so that a daemon that is killed leaves the old groups or the new.
  void RecordGroups(const Gids& allow_groups) override {
    const MutexLock lock(mutex_);
    if (!label_ || allow_groups == groups_) return;
    v1::KeptShare change;
    change.mutable_record()->set_allow_groups(EncodeGroups(allow_groups));
    if (lseek(label_.get(), 0, SEEK_END) < 0 || !change.SerializeToFileDescriptor(label_.get())) {
      spdlog::warn("cannot record a share's new allow_groups: {}", ErrnoText(errno));
      return;
    }
    groups_ = allow_groups;
  }

  void End() noexcept override {
    try {
      Unstore();
    } catch (const Failure& failure) {
      spdlog::debug("{}", failure.what());
    }
  }

 private:
  DescriptorStore& store_;
  const std::shared_ptr<Segment> segment_;
  Mutex mutex_;
  std::string slot_ GUARDED_BY(mutex_);
  const Fd label_;  // only of a public share, since others reach no other
  Gids groups_ GUARDED_BY(mutex_);
};

DescriptorStore::DescriptorStore(bool enabled) : enabled_(enabled) {
  char** names = nullptr;
  const int count = sd_listen_fds_with_names(1, &names);
  std::map<std::string, std::vector<Fd>> slots;
  for (int i = 0; i < count; ++i) {
    slots[names[i]].emplace_back(SD_LISTEN_FDS_START + i);
    std::free(names[i]);
  }
  std::free(static_cast<void*>(names));
  was_empty_ = slots.empty();
  for (auto& [slot, descriptors] : slots) {
    slots_.insert(slot);
    try {
      if (IsLabel(descriptors.back())) std::ranges::reverse(descriptors);
      if (descriptors.size() != 2 || !IsLabel(descriptors[0])) {
        Fail(Code::kDataLoss, "it is not a share's pair of descriptors");
      }
      Label label = ReadLabel(descriptors[0]);
      found_.push_back(
          {std::move(label), std::move(descriptors[1]), {slot, std::move(descriptors[0])}});
    } catch (const Failure& failure) {
      spdlog::warn("leaving alone {} in systemd's descriptor store: {}", Quote(slot),
                   failure.what());
    }
  }
}

bool DescriptorStore::CanKeep(const BankFacts& bank) {
  return std::ranges::find_first_of(bank.handle_types, kDescriptorTypes) != bank.handle_types.end();
}

std::shared_ptr<Segment> DescriptorStore::Keep(std::shared_ptr<Segment> segment,
                                               const BankFacts& bank, Label label) {
  if (!enabled_ || !CanKeep(bank)) return segment;
  const auto type = std::ranges::find_first_of(bank.handle_types, kDescriptorTypes);
  label.kind = bank.kind;
  label.handle_type = *type;
  label.gpu_uuid = bank.gpu_uuid;
  Fd written = WriteLabel(label);
  const Fd exported = segment->Export(*type).descriptor;
  const std::array descriptors = {written.get(), exported.get()};

  // In one message, so that both are kept or neither. systemd reads what its main process has sent
  // before it acts on that process's death.
  const std::string slot = ClaimSlot();
  const std::string message = "FDSTORE=1\nFDPOLL=0\nFDNAME=" + slot;
  const int sent =
      sd_pid_notify_with_fds(0, 0, message.c_str(), descriptors.data(), descriptors.size());
  if (sent < 0) {
    const MutexLock lock(mutex_);
    slots_.erase(slot);
    FailErrno(-sent, "hand the share to systemd, which keeps it across restarts");
  }
  return Resume(std::move(segment), {slot, std::move(written)}, label.record);
}

std::shared_ptr<Segment> DescriptorStore::Resume(std::shared_ptr<Segment> segment, Place place,
                                                 const ShareRecord& record) {
  return std::make_shared<KeptSegment>(*this, std::move(segment), std::move(place), record);
}

std::string DescriptorStore::ClaimSlot() {
  const MutexLock lock(mutex_);
  if (slots_.size() >= kMaxShares) {
    Fail(Code::kOutOfMemory,
         "systemd keeps {} shares in memory across restarts, and has that many. Remove some with "
         "mtierctl rm, or publish to a disk bank",
         kMaxShares);
  }
  while (true) {
    const auto [slot, unused] = slots_.insert(SlotName(next_slot_++ % kMaxShares));
    if (unused) return *slot;
  }
}

void DescriptorStore::Remove(const std::string& slot) {
  const int sent = sd_notify(0, ("FDSTOREREMOVE=1\nFDNAME=" + slot).c_str());
  if (sent < 0) FailErrno(-sent, "take the share out of systemd's descriptor store");
  const MutexLock lock(mutex_);
  slots_.erase(slot);
}

}  // namespace mtier::daemon
