#include "client/engines/cast.h"

#include <cstring>

#include "client/base/dtypes.h"
#include "client/base/kernel_library.h"
#include "client/kernels/device/scaled.cuh"
#include "common/sizes.h"

namespace mtier::client {
namespace {

using device::scaled::kHeaderBytes;
using device::scaled::kRecordBytes;

static_assert(Cast::kUnit == kRecordBytes);

// Enough to fill the link, which is all that a cast waits for. The rest go on training.
constexpr uint32_t kSmsPerSideForPcie = 8;

}  // namespace

Cast::Cast(uint32_t own, uint32_t stored) {
  if (own == MTIER_OPAQUE && stored == MTIER_OPAQUE) return;
  CheckNarrows(own, stored);
  own_ = static_cast<mtier_dtype>(own);
  stored_ = static_cast<mtier_dtype>(stored);
  own_item_bytes_ = DtypeBytes(own);
  stored_item_bytes_ = DtypeBytes(stored);
  loops_ = FindCastLoops(own_, stored_);
}

uint64_t Cast::Count(uint64_t stored_bytes) const {
  if (stored_ != MTIER_SCALED_FP8) return stored_bytes / stored_item_bytes_;
  return stored_bytes - RoundUp(stored_bytes, kRecordBytes) / kRecordBytes * kHeaderBytes;
}

void Cast::CheckSpan(uint64_t offset, const void* pointer, uint64_t length) const {
  const uint64_t tail = length % kRecordBytes;
  if (stored_ == MTIER_SCALED_FP8 ? offset % kRecordBytes != 0 || (tail > 0 && tail <= kHeaderBytes)
                                  : (offset | length) % stored_item_bytes_ != 0) {
    Fail(Code::kInvalidArgument, "{} bytes at offset {} of a block are not whole elements of {}",
         length, offset, DtypeName(stored_));
  }
  if (length > 0 && reinterpret_cast<uintptr_t>(pointer) % own_item_bytes_ != 0) {
    Fail(Code::kInvalidArgument, "a span's pointer, {}, is not aligned for {}", pointer,
         DtypeName(own_));
  }
}

void Cast::OnHost(Direction direction, std::byte* stored, std::byte* own,
                  uint64_t stored_bytes) const {
  const bool write = direction == Direction::kWrite;
  if (*this) {
    write ? loops_.narrow(stored, own, Count(stored_bytes))
          : loops_.widen(own, stored, Count(stored_bytes));
  } else {
    std::memcpy(write ? stored : own, write ? own : stored, stored_bytes);
  }
}

void Cast::Prepare(Direction direction, int device) const {
  Queue(direction, 0, 0, 0, false, {nullptr, device});
}

void Cast::Queue(Direction direction, uint64_t stored, uint64_t own, uint64_t stored_bytes,
                 bool over_pcie, const Stream& stream) const {
  const bool write = direction == Direction::kWrite;
  const KernelLibrary& library = KernelLibrary::Get();
  const mtier_stream on = {stream.handle, stream.device};
  library.Check(
      library.launch_cast(reinterpret_cast<void*>(write ? stored : own), write ? stored_ : own_,
                          reinterpret_cast<void*>(write ? own : stored), write ? own_ : stored_,
                          Count(stored_bytes), over_pcie ? kSmsPerSideForPcie : 0, &on));
}

}  // namespace mtier::client
