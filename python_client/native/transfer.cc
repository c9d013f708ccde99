#include "python_client/native/transfer.h"

#include <span>

#include "python_client/native/block.h"
#include "python_client/native/releaser.h"

namespace mtier::python {
namespace {

// Copy.span: a block, an offset in it, an address, a length, and how that run repeats.
using Repeats = std::vector<std::tuple<uint64_t, uint64_t>>;
using Span = std::tuple<Block&, uint64_t, void*, uint64_t, Repeats>;

Ref Attribute(PyObject* object, PyObject* name) { return Ref::Own(PyObject_GetAttr(object, name)); }

// The runs lie side by side in the program's memory, and apart in the block.
void AddRuns(mtier_span& next, std::span<const Repeats::value_type> repeats,
             std::vector<mtier_span>& spans) {  // NOLINT(misc-no-recursion): once for a dimension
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
  Transfer& transfer = FromPython<Transfer>(made.get());
  transfer.handle = handle;
  transfer.held = std::move(held);
  KeepUntilEnded(transfer);
  return made;
}

// Their storages, since the program may give a tensor another. No Python code runs before this has
// them, so Ctrl-C cannot come between.
std::vector<Ref> MemoryOf(const std::vector<PyObject*>& copies) {
  static PyObject* const names[] = {PyUnicode_InternFromString("tensor"),
                                    PyUnicode_InternFromString("used")};
  static PyObject* const method = PyUnicode_InternFromString("untyped_storage");
  std::vector<Ref> memory;
  for (PyObject* copy : copies) {
    for (PyObject* name : names) {
      const Ref tensor = Attribute(copy, name);
      // It can fail only within a function mode. Start raises that, once the tensor is held.
      PyObject* storage =
          PyErr_Occurred() ? nullptr : PyObject_CallMethodObjArgs(tensor.get(), method, NULL);
      memory.push_back(storage != nullptr ? Ref::Own(storage) : tensor);
    }
  }
  return memory;
}

Ref Start(const std::vector<PyObject*>& copies, bool writes, bool blocking, int32_t device,
          const std::vector<mtier_stream>& streams, std::tuple<uint32_t, uint32_t> cast) {
  static PyObject* const name = PyUnicode_InternFromString("span");
  std::vector<mtier_span> spans;
  std::vector<Block*> blocks;  // which the copies keep alive
  spans.reserve(copies.size());
  for (PyObject* copy : copies) {
    const auto [block, offset, address, length, repeats] =
        FromPython<Span>(Attribute(copy, name).get());
    mtier_span first = {block.id, offset, address, length};
    AddRuns(first, repeats, spans);
    blocks.push_back(&block);
  }
  mtier_client* client = blocks.at(0)->owner().get();
  const mtier_transfer_options options = {.size = sizeof options,
                                          .flags = blocking ? MTIER_INLINE : 0,
                                          .streams = streams.data(),
                                          .stream_count = static_cast<uint32_t>(streams.size()),
                                          .device = device,
                                          .dtype = std::get<0>(cast),
                                          .stored_dtype = std::get<1>(cast)};
  mtier_transfer* handle = nullptr;
  {
    const GilReleased released;
    Check(
        (writes ? mtier_write : mtier_read)(client, spans.data(), spans.size(), &options, &handle));
  }
  if (handle == nullptr) return {};
  Ref transfer = Track(handle, MemoryOf(copies));
  for (Block* block : blocks) block->last = transfer;
  if (PyErr_Occurred()) throw PythonError();
  return transfer;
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
