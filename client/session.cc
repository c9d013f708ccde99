#include "client/session.h"

#include <algorithm>

#include "client/engines/cuda_engine.h"
#include "client/engines/fences.h"
#include "client/segments/gpu.h"
#include "common/sizes.h"
#include "common/threads.h"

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

void* ViewFromGpu(const Arena::Place& place, int device) {
  place.segment->PrepareGpuView();
  const Extent first = place.segment->Reach(device, place.offset);
  for (uint64_t done = 0; done == 0 || done < place.size;) {
    const Extent next = place.segment->Reach(device, place.offset + done);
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
    : connection_(settings, {.notice = [this](const auto& notice) { Heed(notice); },
                             .report = [this] { return Report(); },
                             .moved = [this] { return arena_.HasMoved(); },
                             .closed = [this] { arena_.AbandonLost(); },
                             .restarted =
                                 [this](const auto& list, uint64_t epoch) {
                                   arena_.Renumber(DaemonSupplier::BanksOf(list.banks()), epoch);
                                 }}),
      agents_({.notice = [this](const auto& banks, bool trim) { return HeedAgent(banks, trim); },
               .lost = [this] { DropLost(); }}),
      supplier_(connection_, agents_),
      arena_(supplier_, sessions_made++, settings.timeout),
      cpu_engine_(CopyPool::DefaultThreads()),
      cuda_engine_(NewCudaEngine()),
      staged_engine_(StagedEngine::Tuning::FromEnvironment(), cpu_engine_, *cuda_engine_) {}

Session::~Session() {
  connection_.ReportTraffic();
  connection_.Silence();
  agents_.Silence();
}

void Session::DropLost() {
  arena_.AbandonLost();
  tidier_.Wake();
}

void Session::Retire(std::unique_ptr<Session> session) {
  std::vector<TransferPtr> unfinished = session->arena_.Unfinished();
  std::erase_if(unfinished, [](const TransferPtr& transfer) { return transfer->Poll(); });
  if (unfinished.empty()) return;
  // If no thread can be had, it is leaked: unmapping under a transfer would be worse.
  StartThread("mtier-retire", [doomed = session.release(), unfinished] {
    for (const TransferPtr& transfer : unfinished) transfer->Await(Deadline::max());
    delete doomed;
  }).detach();
}

void Session::Heed(const v1::Notice& notice) {
  if (notice.reloaded()) arena_.ForgetRoutes();
  const auto& trim = notice.trim_bank_ids();
  if (!trim.empty()) arena_.Trim({trim.begin(), trim.end()});
}

uint64_t Session::HeedAgent(const std::set<std::string>& banks, bool trim) {
  const auto [numbers, active_bytes] = arena_.Survey(banks);
  if (trim) arena_.Trim(numbers);
  return active_bytes;
}

v1::Report Session::Report() {
  v1::Report report;
  for (const auto& [bank_id, activity] : arena_.TakeActivity()) {
    v1::Holding& holding = *report.add_holdings();
    holding.set_bank_id(bank_id);
    holding.set_active_bytes(activity.active_bytes);
    holding.set_written_bytes(activity.written_bytes);
    holding.set_read_bytes(activity.read_bytes);
  }
  return report;
}

void Session::Free(BlockId id, std::span<const mtier_stream> streams) {
  const Arena::Leftover leftover = arena_.Free(id, Fences(streams));
  if (leftover == Arena::Leftover::kNow) Tidy();
  if (leftover == Arena::Leftover::kLater) tidier_.Wake();
}

void Session::Tidy() {
  if (arena_.Tidy()) tidier_.Wake();
}

void Session::Reserve(Arena::Request request) {
  if (request.size == 0) return void(arena_.Usage(request.bank));
  request.reserve = true;
  const BlockId id = arena_.Allocate(request);
  try {
    Segment& segment = *arena_.Locate(id).segment;
    if (request.device != kHost && segment.addressable()) segment.Reach(request.device, 0);
  } catch (...) {
    Free(id, {});
    throw;
  }
  Free(id, {});
}

void* Session::View(BlockId id, int device) {
  const Arena::Place place = arena_.Locate(id);
  if (!place.segment->addressable()) FailUnaddressable();
  place.segment->CheckIntact();
  if (device != kHost) return ViewFromGpu(place, device);
  std::byte* start = place.segment->Expose();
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
    transfer = arena_.Submit(staged_engine_, spans, batch);
  };
  device == kHost ? submit() : OnGpu(device, submit, /*only_queues=*/true);
  return transfer;
}

}  // namespace mtier::client
