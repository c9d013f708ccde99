// Keeps shares that no bank stores in systemd's descriptor store, so that they outlive the daemon.
// The format is KeptShare in share_file.proto.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "daemon/banks/bank.h"

namespace mtier::daemon {

/// Thread-safe. With no systemd it keeps nothing.
class DescriptorStore {
 public:
  /// Half of the unit's FileDescriptorStoreMax. systemd looks through all for each that is added,
  /// and passes their names in one variable, which the kernel limits to 128 KiB.
  static constexpr size_t kMaxShares = 8192;

  /// What is kept of a share beside its segment.
  struct Label {
    ShareRecord record;
    uint64_t size = 0;
    bool transient = false;
    v1::BankKind kind = v1::BANK_KIND_UNSPECIFIED;
    v1::HandleType handle_type = v1::HANDLE_TYPE_UNSPECIFIED;
    std::string gpu_uuid;
  };

  /// Where a share is in the store.
  struct Place {
    std::string slot;
    Fd label;
  };

  struct Found {
    Label label;
    Fd exported;
    Place place;
  };

  /// Takes over the descriptors that systemd has passed. Before any thread starts.
  explicit DescriptorStore(bool enabled);

  /// What an earlier run left.
  std::vector<Found> TakeFound() { return std::exchange(found_, {}); }
  bool was_empty() const { return was_empty_; }

  /// Whether the bank's segments can be had as descriptors.
  static bool CanKeep(const BankFacts& bank);
  /// Keeps a sealed segment, if the bank's handles allow it, and returns a wrapper whose Unstore
  /// and End take it out of the store again. Fills in the label's last three fields.
  std::shared_ptr<Segment> Keep(std::shared_ptr<Segment> segment, const BankFacts& bank,
                                Label label);
  /// The same for one that was found there.
  std::shared_ptr<Segment> Resume(std::shared_ptr<Segment> segment, Place place,
                                  const ShareRecord& record);

 private:
  class KeptSegment;

  std::string ClaimSlot();
  void Remove(const std::string& slot);

  const bool enabled_;
  bool was_empty_ = true;
  std::vector<Found> found_;
  Mutex mutex_;
  std::set<std::string> slots_ GUARDED_BY(mutex_);
  size_t next_slot_ GUARDED_BY(mutex_) = 0;
};

}  // namespace mtier::daemon
