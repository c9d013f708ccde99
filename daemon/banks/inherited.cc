#include "daemon/banks/inherited.h"

#include <fcntl.h>

#include <cerrno>

#include "common/checksums.h"
#include "common/failure.h"
#include "common/protocol.h"
#include "daemon/banks/file_locks.h"

namespace mtier::daemon {
namespace {

[[noreturn]] void FailInherited() {
  Fail(Code::kUnavailable,
       "this lease is from before mtierd restarted, so it can be used but not exported or "
       "published. Copy it into a new one");
}

class CountedSegment : public Segment {
 public:
  CountedSegment(Bank& bank, uint64_t size) : bank_(bank), size_(size) { bank.Count(size); }
  ~CountedSegment() override { bank_.Uncount(size_); }

 private:
  Bank& bank_;
  const uint64_t size_;
};

class DeclaredSegment final : public CountedSegment {
 public:
  using CountedSegment::CountedSegment;

  Handle Export(v1::HandleType) const override { FailInherited(); }
  void Seal() override { FailInherited(); }
  bool InUse() const override { return false; }
};

// A memfd or a file. As when it was new, each holder's description has a shared lock.
class InheritedFile final : public CountedSegment {
 public:
  InheritedFile(Bank& bank, uint64_t size, v1::HandleType type, const Fd& exported)
      : CountedSegment(bank, size),
        type_(type),
        flags_(O_RDONLY | (fcntl(exported.get(), F_GETFL) & O_DIRECT)),
        file_(Open(exported)) {}

  Handle Export(v1::HandleType) const override { return {.descriptor = ForHolder(Open(file_))}; }
  std::optional<v1::HandleType> sole_handle_type() const override { return type_; }

  bool InUse() const override { return IsHeld(file_); }

 private:
  Fd Open(const Fd& file) const {
    Fd reopened = Reopen(file, flags_);
    if (!reopened) FailErrno(errno, "open a share's segment");
    return reopened;
  }

  const v1::HandleType type_;
  const int flags_;
  const Fd file_;
};

// The descriptor itself is handed on, since the driver may refuse to export what it has imported.
class InheritedGpuMemory final : public CountedSegment {
 public:
  InheritedGpuMemory(Bank& bank, uint64_t size, const Fd& exported)
      : CountedSegment(bank, size), exported_(Copy(exported)) {}

  Handle Export(v1::HandleType) const override { return {.descriptor = Copy(exported_)}; }
  std::optional<v1::HandleType> sole_handle_type() const override {
    return v1::HANDLE_TYPE_CUDA_FD;
  }
  bool InUse() const override { return false; }

 private:
  static Fd Copy(const Fd& descriptor) {
    Fd copy(fcntl(descriptor.get(), F_DUPFD_CLOEXEC, 0));
    if (!copy) FailErrno(errno, "copy a share's descriptor");
    return copy;
  }

  const Fd exported_;
};

class AbsentBank final : public Bank {
 public:
  explicit AbsentBank(BankFacts facts) : facts_(std::move(facts)) {}

  const BankFacts& facts() const override { return facts_; }
  void Start() override {}
  bool ReachableFrom(const std::string&) const override { return true; }
  std::unique_ptr<Segment> Create(uint64_t, const SegmentRequest&) override { Refuse(); }
  uint64_t Measure(const Setting&) const override { Refuse(); }
  void Describe(v1::Bank& bank) const override {
    bank.set_detail("shares from an earlier configuration");
  }

 private:
  [[noreturn]] static void Refuse() {
    Fail(Code::kUnsupported, "the bank has left the configuration. Choose another");
  }

  const BankFacts facts_;
};

}  // namespace

std::unique_ptr<Segment> InheritSegment(Bank& bank, uint64_t size) {
  return std::make_unique<DeclaredSegment>(bank, size);
}

std::unique_ptr<Segment> InheritSegment(Bank& bank, uint64_t size, v1::HandleType type,
                                        const Fd& exported) {
  if (type == v1::HANDLE_TYPE_CUDA_FD) {
    return std::make_unique<InheritedGpuMemory>(bank, size, exported);
  }
  return std::make_unique<InheritedFile>(bank, size, type, exported);
}

std::unique_ptr<Bank> NewAbsentBank(v1::BankKind kind, v1::HandleType type, std::string gpu_uuid) {
  return std::make_unique<AbsentBank>(BankFacts{.kind = kind,
                                                .most_capacity = kMaxBytes,
                                                .granularity = kPageBytes,
                                                .handle_types = {type},
                                                .gpu_uuid = std::move(gpu_uuid),
                                                .addressable = kind != v1::BANK_KIND_DISK});
}

}  // namespace mtier::daemon
