// Cuts ranges into pieces and joins them again, in constant time: a two-level segregated fit.
//
// Free pieces are listed by size class, 32 classes to each power of two, and two levels of bitmaps
// find the first class that is large enough. Classes only index; a piece is cut to the exact size.
// The records live here, never in the memory, which the CPU may not be able to touch.
//
// Plain logic: its owner serialises access.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace mtier::client {

class Heap {
 public:
  /// Names a piece.
  using Index = uint32_t;
  static constexpr Index kNone = UINT32_MAX;
  static constexpr uint64_t kAlignment = 256;

  Heap() { heads_.fill(kNone); }

  /// Returns the index of the range's first piece, which stays that until the range is removed.
  /// Sizes are multiples of kAlignment, and not 0.
  Index AddRange(uint64_t size);
  void RemoveFreeRange(Index first);

  /// A free piece of at least `size`, or kNone.
  Index Find(uint64_t size) const;
  /// Takes the front of a free piece, which keeps its index.
  void Take(Index index, uint64_t size);
  void Free(Index index);

  Index range(Index index) const { return pieces_[index].range; }
  uint64_t offset(Index index) const { return pieces_[index].offset; }

 private:
  friend struct HeapChecker;  // the tests'

  static constexpr unsigned kLevels = 64;
  static constexpr unsigned kClassesInLevel = 32;

  struct Piece {
    uint64_t offset = 0;
    uint64_t size = 0;  // 0 while the record is spare
    Index range = kNone;
    Index previous = kNone;  // neighbours in the range
    Index next = kNone;
    Index previous_free = kNone;  // neighbours in the class's list
    Index next_free = kNone;      // also links the spare records
    bool free = false;
  };

  static unsigned ClassOf(uint64_t size);
  Index NewRecord();
  void DropRecord(Index index);
  void List(Index index);
  void Unlist(Index index);
  void Absorb(Index front, Index back);

  std::vector<Piece> pieces_;
  Index spare_ = kNone;
  uint64_t levels_ = 0;
  std::array<uint32_t, kLevels> classes_{};
  std::array<Index, size_t{kLevels} * kClassesInLevel> heads_{};
};

}  // namespace mtier::client
