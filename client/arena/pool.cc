#include "client/arena/pool.h"

#include <algorithm>

#include "common/checksums.h"

namespace mtier::client {

// Pages are for a drive's sake, and so that damage to a page is damage to one block.
uint64_t Pool::Footprint(uint64_t size) const {
  const uint64_t mask = (bank.addressable ? Heap::kAlignment : kPageBytes) - 1;
  return (std::max<uint64_t>(size, 1) + mask) & ~mask;
}

void Pool::Count(const HeldSegment& held, const auto& change) {
  if (held.dedicated) return;
  change(account);
  change(total_);
}

HeldSegment& Pool::Hold(std::unique_ptr<Segment> segment, uint64_t room, bool dedicated) {
  segment->ChargeTo(account.pinned);
  const Heap::Index range = heap_.AddRange(room);
  return held_[range] = {std::move(segment), this, range, dedicated};
}

void Pool::Add(std::unique_ptr<Segment> segment) {
  const uint64_t size = segment->size();
  Count(Hold(std::move(segment), size, false), [size](Account& each) {
    each.leased_bytes += size;
    each.cached_bytes += size;
    each.idle_bytes += size;
    ++each.leases_taken;
  });
}

Place Pool::AddDedicated(std::unique_ptr<Segment> segment, uint64_t size) {
  const uint64_t room = Footprint(segment->size());
  HeldSegment& held = Hold(std::move(segment), room, true);
  heap_.Take(held.range, room);
  held.places = 1;
  return {&held, held.range, 0, size};
}

std::optional<Place> Pool::Cut(uint64_t size, uint64_t room) {
  const Heap::Index piece = heap_.Find(Footprint(room));
  if (piece == Heap::kNone) return std::nullopt;
  heap_.Take(piece, Footprint(room));
  HeldSegment& held = held_.find(heap_.range(piece))->second;
  if (held.places++ == 0) {
    Count(held, [&](Account& each) { each.cached_bytes -= held.segment->size(); });
  }
  return Place{&held, piece, heap_.offset(piece), size};
}

void Pool::Activate(const Place& place) {
  const bool first = place.held->active_places++ == 0;
  Count(*place.held, [&](Account& each) {
    each.active_bytes += place.size;
    each.peak_bytes = std::max(each.peak_bytes, each.active_bytes);
    if (first) each.idle_bytes -= place.segment().size();
  });
}

void Pool::Deactivate(const Place& place) {
  const bool last = --place.held->active_places == 0;
  Count(*place.held, [&](Account& each) {
    each.active_bytes -= place.size;
    if (last) each.idle_bytes += place.segment().size();
  });
}

void Pool::Vacate(const Place& place) {
  HeldSegment& held = *place.held;
  held.segment->Discard(place.offset, place.size);
  heap_.Free(place.piece);
  if (--held.places > 0) return;
  Count(held, [&](Account& each) { each.cached_bytes += held.segment->size(); });
  if (held.dedicated) spent.push_back(RemoveEmpty(held));
}

void Pool::ListEmpty(std::vector<HeldSegment*>& empty) {
  for (auto& [range, held] : held_) {
    if (held.places == 0) empty.push_back(&held);
  }
}

std::unique_ptr<Segment> Pool::RemoveEmpty(HeldSegment& held) {
  Count(held, [size = held.segment->size()](Account& each) {
    each.leased_bytes -= size;
    each.cached_bytes -= size;
    each.idle_bytes -= size;
  });
  heap_.RemoveFreeRange(held.range);
  return std::move(held_.extract(held.range).mapped().segment);
}

bool Pool::HasLostSegment() const {
  return std::ranges::any_of(held_, [](const auto& entry) { return entry.second.segment->Lost(); });
}

}  // namespace mtier::client
