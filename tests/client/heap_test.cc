#include "client/arena/heap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

namespace mtier::client {

struct HeapChecker {
  static bool RangeIsFree(const Heap& heap, Heap::Index first) {
    return heap.pieces_[first].free && heap.pieces_[first].next == Heap::kNone;
  }

  // Rechecks every list and neighbour.
  static bool Consistent(const Heap& heap) {
    size_t unlisted = 0;
    for (Heap::Index index = 0; index < heap.pieces_.size(); ++index) {
      const Heap::Piece& piece = heap.pieces_[index];
      if (piece.size == 0) continue;
      unlisted += piece.free ? 1 : 0;
      if ((piece.previous == Heap::kNone) != (piece.range == index && piece.offset == 0))
        return false;
      if (piece.next == Heap::kNone) continue;
      const Heap::Piece& next = heap.pieces_[piece.next];
      if (next.previous != index || next.offset != piece.offset + piece.size ||
          next.range != piece.range || (piece.free && next.free)) {
        return false;
      }
    }
    for (unsigned own = 0; own < heap.heads_.size(); ++own) {
      const uint32_t classes = heap.classes_[own / Heap::kClassesInLevel];
      if ((classes >> (own % Heap::kClassesInLevel) & 1) != (heap.heads_[own] != Heap::kNone) ||
          (heap.levels_ >> (own / Heap::kClassesInLevel) & 1) != (classes != 0)) {
        return false;
      }
      for (Heap::Index at = heap.heads_[own]; at != Heap::kNone;
           at = heap.pieces_[at].next_free, --unlisted) {
        if (!heap.pieces_[at].free || Heap::ClassOf(heap.pieces_[at].size) != own) return false;
      }
    }
    return unlisted == 0;
  }
};

namespace {

constexpr uint64_t kUnit = Heap::kAlignment;

struct Range {
  uint64_t size = 0;
  std::map<uint64_t, uint64_t> taken;  // sizes, by offset

  // 0 if any two pieces overlap, or one overhangs.
  uint64_t LargestGapPlusOne() const {
    uint64_t largest = 0;
    uint64_t end = 0;
    for (const auto& [offset, length] : taken) {
      if (offset < end) return 0;
      largest = std::max(largest, offset - end);
      end = offset + length;
    }
    return end > size ? 0 : std::max(largest, size - end) + 1;
  }
};

class HeapHistory : public testing::TestWithParam<int> {};

TEST_P(HeapHistory, AgreesWithAListOfIntervals) {
  std::mt19937_64 random(GetParam());
  Heap heap;
  std::map<Heap::Index, Range> ranges;
  std::vector<Heap::Index> live;
  const auto free_one = [&] {
    std::swap(live[random() % live.size()], live.back());
    const Heap::Index first = heap.range(live.back());
    ASSERT_EQ(ranges.at(first).taken.erase(heap.offset(live.back())), 1U);
    heap.Free(live.back());
    live.pop_back();
    ASSERT_EQ(HeapChecker::RangeIsFree(heap, first), ranges.at(first).taken.empty());
    if (!HeapChecker::RangeIsFree(heap, first)) return;
    heap.RemoveFreeRange(first);
    ranges.erase(first);
  };
  for (int step = 0; step < 4000; ++step) {
    ASSERT_TRUE(step % 50 != 0 || HeapChecker::Consistent(heap)) << "step " << step;
    if (!live.empty() && random() % 100 < (step / 1000 % 2 == 0 ? 35U : 60U)) {
      free_one();
      continue;
    }
    const uint64_t size = kUnit * (1 + random() % (uint64_t{1} << random() % 14));
    if (heap.Find(size) == Heap::kNone) {
      for (const auto& [first, range] : ranges) {
        ASSERT_TRUE(range.LargestGapPlusOne() <= size) << "missed a gap";
      }
      const uint64_t grown = size + kUnit * (random() % 20000);
      ranges[heap.AddRange(grown)] = {grown};
    }
    const Heap::Index index = heap.Find(size);
    ASSERT_NE(index, Heap::kNone);
    heap.Take(index, size);
    live.push_back(index);
    Range& range = ranges.at(heap.range(index));
    ASSERT_TRUE(range.taken.emplace(heap.offset(index), size).second);
    ASSERT_NE(range.LargestGapPlusOne(), 0U);
  }
  while (!live.empty() && !HasFailure()) free_one();
  EXPECT_TRUE(ranges.empty());
  EXPECT_TRUE(HeapChecker::Consistent(heap));
}

INSTANTIATE_TEST_SUITE_P(Seeds, HeapHistory, testing::Range(0, 4));

TEST(Heap, FitsARangeExactlyAtEveryScale) {
  for (uint64_t size = kUnit; size <= uint64_t{1} << 50; size = size * 3 + kUnit) {
    Heap heap;
    const Heap::Index first = heap.AddRange(size);
    EXPECT_EQ(heap.Find(size), first);
    EXPECT_EQ(heap.Find(size + kUnit), Heap::kNone);
  }
}

}  // namespace
}  // namespace mtier::client
