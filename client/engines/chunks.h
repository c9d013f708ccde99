// Cuts a batch's pieces in staged segments into chunks: whole pages that one request moves through
// one buffer. Neighbours share a chunk, so many small tensors move as fast as one large one, and no
// page of a write is in two. Plain logic.
#pragma once

#include <span>
#include <vector>

#include "client/engines/engine.h"
#include "client/segments/staged_segment.h"

namespace mtier::client {

struct Chunk {
  /// More would keep one worker at scattered reads that others could share.
  static constexpr size_t kMostRanges = 64;

  /// Part of a piece, and where in the buffer it lies.
  struct Fragment {
    uint64_t at = 0;
    std::byte* pointer = nullptr;
    uint64_t length = 0;
    /// The rest of its last page belongs to nobody.
    bool ends_block = false;
  };

  /// Whether the caller's own memory could be the buffer.
  bool IsOnePiece() const { return fragments.size() == 1 && fragments.front().length == bytes; }

  /// The ranges of the `length` bytes at `at` in the buffer.
  std::vector<PageRange> RangesAt(uint64_t at, uint64_t length) const;

  struct Gaps {
    /// Pages that also hold bytes which the write must keep.
    std::vector<PageRange> shared;
    /// Bytes past the ends of blocks.
    std::vector<PageRange> padding;
  };
  /// What a write's fragments leave of the buffer, by offsets in it.
  Gaps FindGaps() const;

  StagedSegment* segment = nullptr;
  std::vector<PageRange> ranges;
  uint64_t bytes = 0;
  std::vector<Fragment> fragments;  // in order of `at`
};

/// `most_bytes` is a multiple of kPageBytes. Sorts the pieces.
std::vector<Chunk> CutIntoChunks(std::span<Piece> pieces, uint64_t most_bytes,
                                 const Cast& cast = {});

}  // namespace mtier::client
