#include "client/session.h"

#include <algorithm>

#include "client/engines/fences.h"
#include "client/segments/gpu.h"
#include "common/sizes.h"

namespace mtier::client {
namespace {

// A child inherits this, so its sessions refuse its parent's blocks.
std::atomic<uint64_t> sessions_made = 0;

std::vector<TransferPtr> Fences(std::span<const mtier_stream> streams) {
  std::vector<TransferPtr> fences;
  for (const mtier_stream& stream : streams)
    fences.push_back(Fence({stream.handle, stream.device}));
  return fences;
}

void* ViewFromGpu(const Arena::Location& place, int device) {
  place.segment->PrepareGpuView();
  const Extent first = place.segment->GpuExtent(device, place.offset);
  for (uint64_t done = 0; done == 0 || done < place.size;) {
    const Extent next = place.segment->GpuExtent(device, place.offset + done);
    if (next.pageable) {
      Fail(Code::kOutOfMemory,
           "cannot pin a segment of {} for GPU {}: it would pass the wired limit, or the driver "
           "has refused. Raise the limit, or copy instead of viewing",
           FormatSize(place.segment->size()), device);
    }
    if (next.address != first.address + done) {
      Fail(Code::kUnsupported,
           "the driver pinned this block in parts, which GPU {} sees at unrelated addresses. Copy "
           "it instead of viewing it, or use smaller blocks",
           device);
    }
    done += next.length;
  }
  return reinterpret_cast<void*>(first.address);
}

}  // namespace

Session::Session(const Settings& settings)
    : connection_(settings, arena_, agents_),
      arena_(supplier_, sessions_made++, settings.timeout,
             [this] { releaser_.Schedule(Clock::now() + SegmentCache::kReleasePause); }) {}

Session::~Session() {
  connection_.ReportTraffic();
  connection_.Stop();
  agents_.Stop();
}

void Session::DestroyWhenIdle(std::unique_ptr<Session> session) {
  std::vector<TransferPtr> unfinished = session->arena_.Transfers();
  if (std::ranges::all_of(unfinished, &Transfer::Poll)) return;
  // Not in the callback, whose worker the destructor waits for.
  WhenAllEnded(std::move(unfinished),
               [doomed = session.release()] { RunInBackground([doomed] { delete doomed; }); });
}

void Session::Free(BlockId id, std::span<const mtier_stream> streams) {
  arena_.Free(id, Fences(streams));
}

void Session::Trim(SegmentCache::Scope scope) {
  arena_.cache().Clear(scope);
  connection_.SendReleases();
}

void Session::Reserve(BlockRequest request) {
  if (request.size == 0) return void(arena_.cache().Usage(request.bank));
  request.reserve = true;
  const BlockId id = arena_.chooser().Allocate(request);
  try {
    Segment& segment = *arena_.Locate(id).segment;
    if (request.device != kHost && segment.addressable()) segment.GpuExtent(request.device, 0);
  } catch (...) {
    Free(id, {});
    throw;
  }
  Free(id, {});
}

void* Session::View(BlockId id, int device) {
  const Arena::Location place = arena_.Locate(id);
  if (!place.segment->addressable()) FailUnaddressable();
  place.segment->CheckIntact();
  if (device != kHost) return ViewFromGpu(place, device);
  std::byte* start = place.segment->HostView();
  if (start == nullptr) {
    Fail(Code::kInvalidArgument,
         "the block is in a gpu bank, so the CPU cannot view it. Name a GPU");
  }
  arena_.NoteView(id);
  return start + place.offset;
}

TransferPtr Session::Start(Direction direction, std::span<const mtier_span> spans, int device,
                           const Cast& cast, std::span<const mtier_stream> streams,
                           bool caller_waits) {
  if (cast) {
    for (const mtier_span& span : spans) cast.CheckSpan(span.offset, span.pointer, span.length);
    // Here, so that a missing compiler fails the call, while the caller still has its data.
    if (device != kHost) cast.Prepare(direction, device);
  }
  const mtier_stream default_stream = {nullptr, device};
  if (device != kHost && streams.empty()) streams = {&default_stream, 1};
  TransferPtr transfer;
  const auto submit = [&] {
    Batch batch{.direction = direction,
                .device = device,
                .cast = cast,
                .origin = streams.empty() ? nullptr : streams.front().handle,
                .caller_waits = caller_waits,
                .after = Fences(streams)};
    batch.sources = batch.after;
    transfer = arena_.order().Submit(staged_engine_, spans, batch);
  };
  device == kHost ? submit() : OnGpu(device, submit, /*only_queues=*/true);
  connection_.NoteTraffic();
  return transfer;
}

}  // namespace mtier::client
