// How a transfer turns the caller's elements into a block's, and back, as it copies them.
//
// Engines count in the block's bytes, and may cut a piece at any multiple of kUnit from its start.
// A piece of scaled FP8 starts at such a multiple of its segment, and so may also be cut at any
// page.
#pragma once

#include <cstddef>
#include <cstdint>

#include "client/segments/transfer.h"
#include "mtier/dtype.h"

namespace mtier::client {

struct CastLoops {
  using Loop = void (*)(void* to, const void* from, uint64_t count);

  Loop narrow = nullptr;
  Loop widen = nullptr;
};

/// For two types of which Narrows is true, with the widest vectors that this CPU has.
CastLoops FindCastLoops(mtier_dtype own, mtier_dtype stored);

class Cast {
 public:
  static constexpr uint64_t kUnit = 256;

  /// None: bytes are copied as they are.
  Cast() = default;
  /// From a transfer's options. Throws Failure.
  Cast(uint32_t own, uint32_t stored);

  explicit operator bool() const { return own_ != MTIER_OPAQUE; }

  /// Throws unless these bytes of a block hold whole elements, which can lie at `pointer`.
  void CheckSpan(uint64_t offset, const void* pointer, uint64_t length) const;
  /// What so many of a block's bytes are at the caller's.
  uint64_t OwnBytes(uint64_t stored_bytes) const {
    return *this ? Count(stored_bytes) * own_item_bytes_ : stored_bytes;
  }

  /// With no cast, this copies.
  void OnHost(Direction direction, std::byte* stored, std::byte* own, uint64_t stored_bytes) const;

  /// Compiles and loads what Queue will need, or throws Failure.
  void Prepare(Direction direction, int device) const;
  /// `over_pcie` says that `stored` is host memory.
  void Queue(Direction direction, uint64_t stored, uint64_t own, uint64_t stored_bytes,
             bool over_pcie, const Stream& stream) const;

 private:
  uint64_t Count(uint64_t stored_bytes) const;

  mtier_dtype own_ = MTIER_OPAQUE;
  mtier_dtype stored_ = MTIER_OPAQUE;
  uint32_t own_item_bytes_ = 1;
  uint32_t stored_item_bytes_ = 1;
  CastLoops loops_;
};

}  // namespace mtier::client
