#include "client/arena/heap.h"

#include <bit>

namespace mtier::client {
namespace {

constexpr unsigned kClassBits = 5;
// A request's own class holds pieces both smaller and larger than it. Only so many are looked at.
constexpr unsigned kMostLookedAt = 128;

}  // namespace

unsigned Heap::ClassOf(uint64_t size) {
  const uint64_t units = size / kAlignment;
  const unsigned shift = std::bit_width(units >> (kClassBits + 1));
  return shift * kClassesInLevel + static_cast<unsigned>(units >> shift);
}

Heap::Index Heap::AddRange(uint64_t size) {
  const Index index = NewRecord();
  pieces_[index] = {.size = size, .range = index};
  List(index);
  return index;
}

void Heap::RemoveFreeRange(Index first) {
  Unlist(first);
  DropRecord(first);
}

Heap::Index Heap::Find(uint64_t size) const {
  const unsigned own = ClassOf(size);
  // Tensors come in the same few sizes, so the hole that one left is the best place for the next.
  Index index = heads_[own];
  if (index != kNone && pieces_[index].size >= size) return index;

  unsigned level = own / kClassesInLevel;
  uint32_t larger = classes_[level] & (~uint32_t{1} << (own % kClassesInLevel));
  if (const uint64_t above = levels_ & (~uint64_t{1} << level); larger == 0 && above != 0) {
    level = std::countr_zero(above);
    larger = classes_[level];
  }
  if (larger != 0) return heads_[level * kClassesInLevel + std::countr_zero(larger)];

  for (unsigned looked = 0; index != kNone && looked < kMostLookedAt; ++looked) {
    if (pieces_[index].size >= size) return index;
    index = pieces_[index].next_free;
  }
  return kNone;
}

void Heap::Take(Index index, uint64_t size) {
  // First, as it may throw and may move the records.
  const Index rest = pieces_[index].size > size ? NewRecord() : kNone;
  Unlist(index);
  if (rest == kNone) return;
  Piece& piece = pieces_[index];
  pieces_[rest] = {.offset = piece.offset + size,
                   .size = piece.size - size,
                   .range = piece.range,
                   .previous = index,
                   .next = piece.next};
  if (piece.next != kNone) pieces_[piece.next].previous = rest;
  piece.next = rest;
  piece.size = size;
  List(rest);
}

void Heap::Free(Index index) {
  if (const Index next = pieces_[index].next; next != kNone && pieces_[next].free) {
    Unlist(next);
    Absorb(index, next);
  }
  if (const Index previous = pieces_[index].previous; previous != kNone && pieces_[previous].free) {
    Unlist(previous);
    Absorb(previous, index);
    index = previous;
  }
  List(index);
}

void Heap::Absorb(Index front, Index back) {
  const Index next = pieces_[back].next;
  pieces_[front].size += pieces_[back].size;
  pieces_[front].next = next;
  if (next != kNone) pieces_[next].previous = front;
  DropRecord(back);
}

Heap::Index Heap::NewRecord() {
  if (spare_ == kNone) {
    pieces_.emplace_back();
    return static_cast<Index>(pieces_.size() - 1);
  }
  const Index index = spare_;
  spare_ = pieces_[index].next_free;
  return index;
}

void Heap::DropRecord(Index index) {
  pieces_[index].size = 0;
  pieces_[index].next_free = spare_;
  spare_ = index;
}

void Heap::List(Index index) {
  Piece& piece = pieces_[index];
  const unsigned own = ClassOf(piece.size);
  piece.free = true;
  piece.previous_free = kNone;
  piece.next_free = heads_[own];
  if (piece.next_free != kNone) pieces_[piece.next_free].previous_free = index;
  heads_[own] = index;
  classes_[own / kClassesInLevel] |= uint32_t{1} << (own % kClassesInLevel);
  levels_ |= uint64_t{1} << (own / kClassesInLevel);
}

void Heap::Unlist(Index index) {
  Piece& piece = pieces_[index];
  piece.free = false;
  if (piece.next_free != kNone) pieces_[piece.next_free].previous_free = piece.previous_free;
  if (piece.previous_free != kNone) {
    pieces_[piece.previous_free].next_free = piece.next_free;
    return;
  }
  const unsigned own = ClassOf(piece.size);
  heads_[own] = piece.next_free;
  if (piece.next_free != kNone) return;
  uint32_t& classes = classes_[own / kClassesInLevel];
  classes &= ~(uint32_t{1} << (own % kClassesInLevel));
  if (classes == 0) levels_ &= ~(uint64_t{1} << (own / kClassesInLevel));
}

}  // namespace mtier::client
