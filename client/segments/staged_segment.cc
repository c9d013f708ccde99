#include "client/segments/staged_segment.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/sizes.h"

namespace mtier::client {
namespace {

constexpr int kAttempts = 5;

// One page of a share's checksums, fit for O_DIRECT.
struct alignas(kPageBytes) TablePage : std::array<Checksum, kChecksumsInPage> {};
constexpr uint64_t kTablePagesAtOnce = 256;

template <typename Visit>
void ForEachPage(std::span<const PageRange> ranges, const Visit& visit) {
  for (const PageRange& range : ranges) {
    const uint64_t end = (range.offset + range.length) / kPageBytes;
    for (uint64_t page = range.offset / kPageBytes; page < end; ++page) visit(page);
  }
}

}  // namespace

StagedSegment::StagedSegment(std::shared_ptr<Lease> lease, uint64_t bytes, Purpose purpose,
                             std::unique_ptr<Store> store)
    : Segment(std::move(lease),
              purpose == Purpose::kBlocks ? RoundDown(bytes, kPageBytes) : WithoutChecksums(bytes),
              purpose == Purpose::kAttached ? Access::kReadOnly : Access::kWritable),
      purpose_(purpose),
      store_(std::move(store)),
      checksums_(size() / kPageBytes),
      known_(size() / kPageBytes) {}

void StagedSegment::CheckIntact() const {
  if (const std::string loss = store_->Loss(); !loss.empty()) throw Failure(Code::kDataLoss, loss);
}

void StagedSegment::RetryOnDamage(const std::function<void(bool)>& attempt) const {
  for (int tries = 1;; ++tries) {
    CheckIntact();
    try {
      return attempt(tries > 1);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kDataLoss || tries == kAttempts) throw;
    }
  }
}

void StagedSegment::Read(std::span<const PageRange> ranges, std::span<std::byte> to,
                         Memory memory) {
  // What was damaged may have been a share's checksums, on their way here.
  RetryOnDamage([&](bool again) {
    const std::vector<Checksum> expected = Expected(ranges, again);
    if (memory == Memory::kGpu) return store_->ReadAt(ranges, to, Digest(expected));
    store_->ReadAt(ranges, to, std::nullopt);
    Verify(ranges, to.data(), expected);
  });
}

void StagedSegment::Verify(std::span<const PageRange> ranges, const std::byte* pages,
                           std::span<const Checksum> expected) const {
  std::vector<Checksum> found(expected.size());
  ChecksumPages(pages, found);
  size_t index = 0;
  ForEachPage(ranges, [&](uint64_t page) {
    if (found[index] != expected[index] && (purpose_ == Purpose::kAttached || known_[page] != 0)) {
      Fail(Code::kDataLoss,
           "the data is damaged: a page from {} does not match its checksum. Other tensors are not "
           "affected. Check the hardware, and store this one again",
           traits().place);
    }
    ++index;
  });
}

void StagedSegment::Write(std::span<const PageRange> ranges, std::span<const std::byte> from,
                          Memory memory) {
  std::vector<Checksum> checksums(from.size() / kPageBytes);
  if (memory == Memory::kCpu) ChecksumPages(from.data(), checksums);
  RetryOnDamage([&](bool) { store_->WriteAt(ranges, from, checksums, memory == Memory::kGpu); });
  auto next = checksums.begin();
  ForEachPage(ranges, [&](uint64_t page) {
    checksums_[page] = *next++;
    known_[page] = 1;
  });
}

uint64_t StagedSegment::Written(std::span<const PageRange> ranges) const {
  uint64_t pages = 0;
  ForEachPage(ranges,
              [&](uint64_t page) { pages += purpose_ == Purpose::kAttached ? 1 : known_[page]; });
  return pages * kPageBytes;
}

void StagedSegment::Discard(uint64_t offset, uint64_t length) {
  if (purpose_ != Purpose::kBlocks) return;
  std::memset(known_.data() + offset / kPageBytes, 0, RoundUp(length, kPageBytes) / kPageBytes);
}

std::vector<Checksum> StagedSegment::Expected(std::span<const PageRange> ranges, bool afresh) {
  std::unique_lock lock(loading_, std::defer_lock);
  if (purpose_ == Purpose::kAttached) {
    lock.lock();
    for (const PageRange& range : ranges) Load(range, afresh);
  }
  std::vector<Checksum> expected;
  ForEachPage(ranges, [&](uint64_t page) { expected.push_back(checksums_[page]); });
  return expected;
}

// Reads well ahead, since other readers wait meanwhile and mostly want what follows.
void StagedSegment::Load(const PageRange& range, bool afresh) {
  const uint64_t end = (range.offset + range.length) / kPageBytes;
  const uint64_t most = std::min(afresh ? 1 : kTablePagesAtOnce, traits().most_bytes / kPageBytes);
  for (uint64_t first = RoundDown(range.offset / kPageBytes, kChecksumsInPage); first < end;
       first += kChecksumsInPage) {
    if (known_[first] != 0 && !afresh) continue;
    const uint64_t count = std::min(most * kChecksumsInPage, checksums_.size() - first);
    std::vector<TablePage> table(RoundUp(count, kChecksumsInPage) / kChecksumsInPage);
    const PageRange stored = {size() + first * sizeof(Checksum), table.size() * kPageBytes};
    store_->ReadAt({&stored, 1}, std::as_writable_bytes(std::span(table)), std::nullopt);
    std::memcpy(&checksums_[first], table.data(), count * sizeof(Checksum));
    std::memset(&known_[first], 1, count);
  }
}

void StagedSegment::Seal() {
  // A fresh segment holds zeros, and readers check every page.
  const TablePage zeros{};
  Checksum of_zeros = 0;
  ChecksumPages(reinterpret_cast<const std::byte*>(&zeros), {&of_zeros, 1});
  for (size_t page = 0; page < known_.size(); ++page) {
    if (known_[page] == 0) checksums_[page] = of_zeros;
  }
  const uint64_t step =
      std::min(kTablePagesAtOnce, traits().most_bytes / kPageBytes) * kChecksumsInPage;
  for (uint64_t first = 0; first < checksums_.size(); first += step) {
    const uint64_t count = std::min(step, checksums_.size() - first);
    std::vector<TablePage> table(RoundUp(count, kChecksumsInPage) / kChecksumsInPage);
    std::memcpy(table.data(), &checksums_[first], count * sizeof(Checksum));
    const auto bytes = std::as_bytes(std::span(table));
    const PageRange stored = {size() + first * sizeof(Checksum), bytes.size()};
    std::vector<Checksum> own(table.size());
    ChecksumPages(bytes.data(), own);
    RetryOnDamage([&](bool) { store_->WriteAt({&stored, 1}, bytes, own, false); });
  }
  store_->KeepForShare();
}

}  // namespace mtier::client
