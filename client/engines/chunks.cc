#include "client/engines/chunks.h"

#include <algorithm>

#include "common/sizes.h"

namespace mtier::client {
namespace {

// Adds as much of `piece` as has room, and returns how much that was.
uint64_t Add(Chunk& chunk, const Piece& piece, uint64_t most_bytes) {
  const uint64_t page = RoundDown(piece.offset, kPageBytes);
  const PageRange* last = chunk.ranges.empty() ? nullptr : &chunk.ranges.back();
  if (last == nullptr || page < last->offset || page > last->offset + last->length) {
    if (chunk.bytes == most_bytes || chunk.ranges.size() == Chunk::kMostRanges) return 0;
    chunk.ranges.push_back({page, 0});
  }
  PageRange& range = chunk.ranges.back();
  const uint64_t before = chunk.bytes - range.length;
  const uint64_t at = before + (piece.offset - range.offset);
  if (at >= most_bytes) return 0;
  const uint64_t length = std::min(piece.length, most_bytes - at);
  chunk.fragments.push_back(
      {at, piece.pointer, length, piece.ends_block && length == piece.length});
  chunk.bytes = std::max(chunk.bytes, RoundUp(at + length, kPageBytes));
  range.length = chunk.bytes - before;
  return length;
}

}  // namespace

std::vector<Chunk> CutIntoChunks(std::span<Piece> pieces, uint64_t most_bytes, const Cast& cast) {
  const auto place = [](const Piece& piece) {
    return std::pair(reinterpret_cast<uintptr_t>(piece.segment), piece.offset);
  };
  if (!std::ranges::is_sorted(pieces, {}, place)) std::ranges::sort(pieces, {}, place);
  std::vector<Chunk> chunks;
  for (Piece left : pieces) {
    auto* segment = static_cast<StagedSegment*>(left.segment);
    const uint64_t most = std::min(most_bytes, segment->traits().most_bytes);
    while (left.length > 0) {
      const bool open = !chunks.empty() && chunks.back().segment == segment;
      const uint64_t added = open ? Add(chunks.back(), left, most) : 0;
      if (added == 0) chunks.push_back({segment});
      left.offset += added;
      left.pointer += cast.OwnBytes(added);
      left.length -= added;
    }
  }
  return chunks;
}

std::vector<PageRange> Chunk::RangesAt(uint64_t at, uint64_t length) const {
  std::vector<PageRange> found;
  for (const PageRange& range : ranges) {
    const uint64_t skipped = std::min(at, range.length);
    const uint64_t taken = std::min(length, range.length - skipped);
    if (taken > 0) found.push_back({range.offset + skipped, taken});
    at -= skipped;
    length -= taken;
  }
  return found;
}

Chunk::Gaps Chunk::FindGaps() const {
  Gaps gaps;
  uint64_t covered = 0;
  const auto keep_until = [&](uint64_t end) {
    if (end <= covered) return;
    const uint64_t first = RoundDown(covered, kPageBytes);
    if (gaps.shared.empty() || first > gaps.shared.back().offset + gaps.shared.back().length) {
      gaps.shared.push_back({first, 0});
    }
    gaps.shared.back().length = RoundUp(end, kPageBytes) - gaps.shared.back().offset;
  };
  for (const Fragment& fragment : fragments) {
    keep_until(fragment.at);
    covered = std::max(covered, fragment.at + fragment.length);
    if (fragment.ends_block && covered % kPageBytes != 0) {
      gaps.padding.push_back({covered, kPageBytes - covered % kPageBytes});
      covered = RoundUp(covered, kPageBytes);
    }
  }
  keep_until(bytes);
  return gaps;
}

}  // namespace mtier::client
