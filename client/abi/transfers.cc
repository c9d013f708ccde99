// The C ABI: transfers.
#include <algorithm>

#include "client/abi/client.h"
#include "client/base/nvtx.h"
#include "client/engines/fences.h"

using namespace mtier;
using namespace mtier::client;

struct mtier_transfer {
  uint64_t born = ForkCount();
  TransferPtr transfer;
};

namespace {

constexpr mtier_transfer_options kDefaults = MTIER_TRANSFER_OPTIONS_INIT;
constexpr size_t kMaxSpans = size_t{1} << 24;
// A longer time-out would overflow the clock.
constexpr std::chrono::microseconds kLongestWait = std::chrono::years(100);

const TransferPtr& Own(const mtier_transfer& handle) {
  if (handle.born != ForkCount()) {
    Fail(Code::kInvalidArgument,
         "this transfer was started before a fork. Wait for it in the parent");
  }
  return handle.transfer;
}

mtier_status Outcome(const Transfer& transfer) {
  const Failure* failure = transfer.failure();
  if (failure == nullptr) return MTIER_OK;
  return Report(static_cast<mtier_status>(failure->code()), failure->what());
}

mtier_status Start(Direction direction, mtier_client* client, const mtier_span* spans, size_t count,
                   const mtier_transfer_options* options, mtier_transfer** handle) {
  return Guard([&] {
    if (handle != nullptr) *handle = nullptr;
    const auto given = CheckedOptions(options, kDefaults, MTIER_INLINE);
    const auto batch = CheckedArray(spans, count, kMaxSpans, "spans");
    uint64_t bytes = 0;
    for (const mtier_span& span : batch) bytes += span.length;
    const NvtxRange range(direction == Direction::kWrite ? "offload" : "prefetch", bytes);
    const TransferPtr transfer = SessionOf(client).Start(
        direction, batch, CheckedDevice(given.device), Cast(given.dtype, given.stored_dtype),
        CheckedStreams(given.streams, given.stream_count),
        handle == nullptr || (given.flags & MTIER_INLINE) != 0);
    if (!transfer) return;
    // The call may not fail once the transfer is under way, so with no memory for a handle it
    // waits.
    if (handle != nullptr) *handle = new (std::nothrow) mtier_transfer{.transfer = transfer};
    if (handle == nullptr || *handle == nullptr) transfer->Finish();
  });
}

}  // namespace

mtier_status mtier_write(mtier_client* client, const mtier_span* spans, size_t count,
                         const mtier_transfer_options* options, mtier_transfer** transfer) {
  return Start(Direction::kWrite, client, spans, count, options, transfer);
}

mtier_status mtier_read(mtier_client* client, const mtier_span* spans, size_t count,
                        const mtier_transfer_options* options, mtier_transfer** transfer) {
  return Start(Direction::kRead, client, spans, count, options, transfer);
}

mtier_status mtier_transfer_wait(mtier_transfer* transfer, int64_t timeout_us) {
  if (transfer == nullptr) return MTIER_OK;
  return Guard([&] {
    if (timeout_us < MTIER_FOREVER) timeout_us = 0;  // a deadline that has passed
    const auto timeout = std::min(std::chrono::microseconds(timeout_us), kLongestWait);
    Transfer& own = *Own(*transfer);
    std::optional<NvtxRange> range;
    if (timeout_us != 0 && !own.ended()) range.emplace("wait");
    if (own.Await(timeout_us < 0 ? Deadline::max() : Clock::now() + timeout)) return Outcome(own);
    return Report(MTIER_TIMEOUT, "the transfer has not ended yet, and goes on. Wait for it again");
  });
}

mtier_status mtier_transfer_then(mtier_transfer* transfer,
                                 void (*callback)(void* argument, mtier_status status),
                                 void* argument) {
  return Guard([&] {
    Required(callback, "callback");
    if (transfer == nullptr) return callback(argument, MTIER_OK);
    // The callback may release the handle.
    const TransferPtr own = Own(*transfer);
    own->Then(Urgency::kWatched,
              [callback, argument, &ended = *own] { callback(argument, Outcome(ended)); });
  });
}

mtier_status mtier_transfer_precede(mtier_transfer* transfer, const mtier_stream* stream) {
  if (transfer == nullptr) return MTIER_OK;
  return Guard([&] {
    Transfer& own = *Own(*transfer);
    MakeStreamFollow(own, {Required(stream, "stream")->handle, stream->device});
    return Outcome(own);
  });
}

mtier_status mtier_transfer_stream(mtier_transfer* transfer, mtier_stream* stream) {
  return Guard([&] {
    const auto own = transfer != nullptr ? Own(*transfer)->stream() : std::nullopt;
    *Required(stream, "stream") =
        own ? mtier_stream{own->handle, own->device} : mtier_stream{nullptr, MTIER_HOST};
  });
}

mtier_status mtier_fence_device(const mtier_stream* stream, mtier_transfer** transfer) {
  return Guard([&] {
    *Required(transfer, "transfer") = nullptr;
    auto made = std::make_unique<mtier_transfer>();
    made->transfer = FenceDevice({Required(stream, "stream")->handle, stream->device});
    *transfer = made.release();
  });
}

mtier_status mtier_note_capture(int begins) {
  return Guard([&] { NoteCapture(begins != 0); });
}

void mtier_transfer_release(mtier_transfer* transfer) {
  // A child's copy may be locked by a thread that the child does not have.
  if (transfer != nullptr && transfer->born == ForkCount()) delete transfer;
}
