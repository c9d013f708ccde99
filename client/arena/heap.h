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
  /// Indexes of pieces are small and dense, so the owner can keep its own records in a vector.
  using Index = uint32_t;
  static constexpr Index kNone = UINT32_MAX;
  static constexpr uint64_t kAlignment = 256;

  /// Pieces are cut from one pool's ranges at a time.
  using Pool = uint32_t;
  Pool AddPool();

  /// Returns the index of the range's first piece, which stays that until the range is removed.
  /// Sizes are multiples of kAlignment, and not 0.
  Index AddRange(Pool pool, uint64_t size);
  /// For tests.
  bool RangeIsFree(Index first) const {
    return pieces_[first].free && pieces_[first].next == kNone;
  }
  void RemoveFreeRange(Index first);

  /// A free piece of at least `size`, or kNone.
  Index Find(Pool pool, uint64_t size) const;
  /// Takes the front of a free piece, which keeps its index.
  void Take(Index index, uint64_t size);
  void Free(Index index);

  Index range(Index index) const { return pieces_[index].range; }
  uint64_t offset(Index index) const { return pieces_[index].offset; }
  /// Above every index.
  size_t index_limit() const { return pieces_.size(); }

  /// Rechecks every list and neighbour, for tests.
  bool Consistent() const;

 private:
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
    uint32_t pool : 31 = 0;
    uint32_t free : 1 = 0;
  };

  struct Lists {
    uint64_t levels = 0;
    std::array<uint32_t, kLevels> classes{};
    std::array<Index, size_t{kLevels} * kClassesInLevel> heads{};
  };

  static unsigned ClassOf(uint64_t size);
  Index NewRecord();
  void DropRecord(Index index);
  void List(Index index);
  void Unlist(Index index);
  void Absorb(Index front, Index back);

  std::vector<Piece> pieces_;
  Index spare_ = kNone;
  std::vector<Lists> pools_;
};

}  // namespace mtier::client
