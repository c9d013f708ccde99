#include "python_client/native/transfer.h"

#include <algorithm>
#include <span>

#include "python_client/native/block.h"
#include "python_client/native/copy.h"
#include "python_client/native/releaser.h"
#include "python_client/native/streams.h"

namespace mtier::python {
namespace {

// The runs lie side by side in the program's memory, and apart in the block.
// NOLINTNEXTLINE(misc-no-recursion): once for each dimension
void AddRuns(mtier_span& next, std::span<const Copy::Repeats::value_type> repeats,
             std::vector<mtier_span>& spans) {
  if (repeats.empty()) {
    spans.push_back(next);
    next.pointer = static_cast<char*>(next.pointer) + next.length;
    return;
  }
  const auto [count, stride] = repeats.front();
  for (uint64_t done = 0; done < count; ++done, next.offset += stride) {
    AddRuns(next, repeats.subspan(1), spans);
  }
  next.offset -= count * stride;
}

Ref Track(mtier_transfer* handle, std::vector<Ref> held) {
  Ref made = New<Transfer>();
  auto& transfer = FromPython<Transfer>(made.get());
  transfer.handle = handle;
  transfer.held = std::move(held);
  KeepUntilEnded(transfer);
  return made;
}

// None if it is done already.
Ref StartBatch(std::span<PyObject* const> batch, bool writes,
               const std::vector<mtier_stream>& streams) {
  std::vector<mtier_span> spans;
  spans.reserve(batch.size());
  for (PyObject* each : batch) {
    const Copy& copy = FromPython<Copy>(each);
    mtier_span run = copy.span;
    AddRuns(run, copy.repeats, spans);
  }
  const Copy& first = FromPython<Copy>(batch.front());
  mtier_client* client = FromPython<Block>(first.block.get()).owner().get();
  const mtier_transfer_options options = {.size = sizeof options,
                                          .flags = first.is_blocking ? MTIER_INLINE : 0,
                                          .streams = streams.data(),
                                          .stream_count = static_cast<uint32_t>(streams.size()),
                                          .device = first.device,
                                          .dtype = std::get<0>(first.cast),
                                          .stored_dtype = std::get<1>(first.cast)};
  mtier_transfer* handle = nullptr;
  {
    const GilReleased released;
    Check(
        (writes ? mtier_write : mtier_read)(client, spans.data(), spans.size(), &options, &handle));
  }
  if (handle == nullptr) return {};
  Ref made = Track(handle, {batch.begin(), batch.end()});
  // It is the storages that count, since the program may give a tensor another. They are taken
  // here, where Ctrl-C cannot come between. Should that fail, the copies still hold the tensors.
  std::vector<Ref> storages;
  for (PyObject* each : batch) FromPython<Block>(FromPython<Copy>(each).block.get()).last = made;
  for (PyObject* each : batch) {
    const Copy& copy = FromPython<Copy>(each);
    storages.push_back(CallMethod<"untyped_storage">(copy.used));
    if (copy.tensor.get() != copy.used.get())
      storages.push_back(CallMethod<"untyped_storage">(copy.tensor));
  }
  if (auto& transfer = FromPython<Transfer>(made.get()); !transfer.succeeded) {
    transfer.held.swap(storages);
  }
  return made;
}

// Copies that agree in this can share a transfer. What this thread copies itself comes last.
auto BatchKey(PyObject* object) {
  const Copy& copy = FromPython<Copy>(object);
  PyObject* client = FromPython<Block>(copy.block.get()).client.get();
  return std::tuple(copy.is_blocking, -copy.device, client, copy.after.get(), copy.cast);
}

Ref Start(std::vector<PyObject*> copies, bool writes, PyObject* streams_for, PyObject* stream) {
  std::erase_if(copies,
                [](PyObject* each) { return FromPython<Copy>(each).used.get() == Py_None; });
  if (copies.size() > 1) std::ranges::stable_sort(copies, {}, BatchKey);
  Ref started = Ref::Own(PyList_New(0));
  for (auto next = copies.begin(); next != copies.end();) {
    const auto end =
        std::ranges::upper_bound(next + 1, copies.end(), BatchKey(*next), {}, BatchKey);
    const std::span batch(std::exchange(next, end), end);
    const auto listed = [&] { return std::vector<Ref>(batch.begin(), batch.end()); };
    std::vector<mtier_stream> streams;
    const bool on_gpu = FromPython<Copy>(batch.front()).device != MTIER_HOST;
    if (on_gpu || stream != Py_None || UsesGpus()) {
      streams = FromPython<decltype(streams)>(Call(Ref(streams_for), listed(), Ref(stream)).get());
    }
    const Ref transfer = StartBatch(batch, writes, streams);
    if (transfer.get() != Py_None) Append(started, ToPython(std::tuple(transfer, listed())));
  }
  return started;
}

Ref Fence(const Client& client, const std::vector<mtier_stream>& streams, PyObject* held) {
  mtier_transfer_options options = MTIER_TRANSFER_OPTIONS_INIT;
  options.streams = streams.data();
  options.stream_count = streams.size();
  options.device = streams.at(0).device;
  mtier_transfer* handle = nullptr;
  {
    const GilReleased released;
    Check(mtier_read(client.get(), nullptr, 0, &options, &handle));
  }
  return Track(handle, {Ref(held)});
}

Ref FenceDevice(const mtier_stream& stream) {
  mtier_transfer* handle = nullptr;
  {
    const GilReleased released;
    Check(mtier_fence_device(&stream, &handle));
  }
  return Track(handle, {});
}

void NoteCapture(bool begins) {
  const GilReleased released;
  mtier_note_capture(begins);
}

bool Settle(Transfer& transfer, double deadline) {
  if (transfer.succeeded) return true;
  mtier_status status = MTIER_TIMEOUT;
  Await(deadline, [&](std::chrono::microseconds slice) {
    status = mtier_transfer_wait(transfer.handle, slice.count());
    return status != MTIER_TIMEOUT;
  });
  transfer.Note(status);
  return status != MTIER_TIMEOUT;
}

bool Ended(Transfer& transfer) { return Settle(transfer, 0); }

bool Succeeded(Transfer& transfer) { return Ended(transfer) && *transfer.succeeded; }

void Wait(Transfer& transfer) {
  Settle(transfer, kNever);
  if (!*transfer.succeeded) Check(mtier_transfer_wait(transfer.handle, 0));
}

void Then(Transfer& transfer, PyObject* callback) {
  if (transfer.succeeded) return void(Call(Ref(callback), *transfer.succeeded));
  transfer.callbacks.emplace_back(callback);
}

void Hold(Transfer& transfer, PyObject* object) {
  if (!transfer.succeeded) transfer.held.emplace_back(object);
}

void LetGo(Transfer& transfer) { const auto dropped = std::exchange(transfer.held, {}); }

std::optional<mtier_stream> CarryingStream(const Transfer& transfer) {
  mtier_stream stream = {nullptr, MTIER_HOST};
  mtier_transfer_stream(transfer.handle, &stream);  // in a forked child it has none
  return stream.device == MTIER_HOST ? std::nullopt : std::optional(stream);
}

void Precede(const Transfer& transfer, const mtier_stream& stream) {
  const GilReleased released;
  Check(mtier_transfer_precede(transfer.handle, &stream));
}

}  // namespace

void Transfer::Note(mtier_status status) {
  if (status == MTIER_TIMEOUT) return;
  // Other threads run during a callback, and may add more or get here too. If one raises, the next
  // thread to look runs them all again.
  for (size_t next = 0; next < callbacks.size(); ++next) {  // NOLINT(modernize-loop-convert)
    Call(Ref(callbacks[next]), status == MTIER_OK);
  }
  succeeded = status == MTIER_OK;
  const auto dropped = std::exchange(callbacks, {});
  LetGo(*this);
  StopKeeping(*this);
}

void AddTransfer(PyObject* module) {
  AddFunctions(module,
               {Function<Start>("start"), Function<Fence>("fence"),
                Function<FenceDevice>("fence_device"), Function<NoteCapture>("note_capture")});
  AddType<Transfer>(
      module, {.methods = {Method<Settle>("settle"), Method<Ended>("ended"),
                           Method<Succeeded>("succeeded"), Method<Wait>("wait"),
                           Method<Then>("then"), Method<Hold>("hold"), Method<LetGo>("let_go"),
                           Method<CarryingStream>("stream"), Method<Precede>("precede")}});
}

}  // namespace mtier::python
