// The C ABI: allocators. PyTorch calls bare functions, with nothing to say which client or bank is
// meant, so each allocator is a slot in a table, and has functions of its own.
#include "mtier/allocator.h"

#include <array>
#include <cstdio>

#include "client/abi/client.h"
#include "common/checksums.h"
#include "common/text.h"

using namespace mtier;
using namespace mtier::client;

namespace {

using Role = Allocator::Role;

constexpr size_t kSlots = 256;

// Filled once, under a NoFork, and never used for another: old functions may still be called.
struct Slot {
  std::atomic<mtier_client*> client = nullptr;
  const std::string* bank = nullptr;
  Role role = Role::kUnknown;
};

std::array<Slot, kSlots> slots;
Slot own_slot;

Session& SessionIn(const Slot& slot) {
  mtier_client* client = slot.client;
  if (client == nullptr) Fail(Code::kInvalidArgument, "this allocator's client is disconnected");
  return SessionOf(client);
}

// PyTorch asks again when it has emptied its cache, so the same cause is told only once in a row.
void PrintFailure() {
  static std::atomic<uint64_t> told = 0;
  const std::string_view cause = LastError();
  const uint64_t hash = Hash(cause);
  if (told.exchange(hash) != hash) std::fprintf(stderr, "mtier: %s\n", cause.data());
}

void* Allocate(const Slot& slot, size_t size, int device, void* stream) {
  if (size == 0) return nullptr;
  void* pointer = nullptr;
  const mtier_status status = Guard([&] {
    pointer = SessionIn(slot).allocator().Allocate(*slot.bank, size, {stream, device}, slot.role);
  });
  if (status != MTIER_OK && slot.role == Role::kSole) throw std::runtime_error(LastError());
  if (status != MTIER_OK) PrintFailure();
  return pointer;
}

void Free(const Slot& slot, void* pointer, void* stream) {
  if (slot.client != nullptr) Guard([&] { SessionIn(slot).allocator().Free(pointer, stream); });
}

void RecordStream(const Slot& slot, void* pointer, void* stream) {
  if (slot.client == nullptr) return;
  Guard([&] { SessionIn(slot).allocator().RecordStream(pointer, stream); });
}

template <size_t... kIndexes>
constexpr std::array<mtier_allocator, kSlots> FunctionsOf(std::index_sequence<kIndexes...>) {
  return {mtier_allocator{
      .allocate = [](size_t size, int device,
                     void* stream) { return Allocate(slots[kIndexes], size, device, stream); },
      .release = [](void* pointer, size_t, int,
                    void* stream) { Free(slots[kIndexes], pointer, stream); },
      .record_stream = [](void* pointer,
                          void* stream) { RecordStream(slots[kIndexes], pointer, stream); }}...};
}

constexpr auto kFunctions = FunctionsOf(std::make_index_sequence<kSlots>());

size_t SlotFor(mtier_client* client, std::string_view bank, Role role) {
  const NoFork no_fork;
  for (size_t index = 0; index < kSlots; ++index) {
    Slot& slot = slots[index];
    if (slot.bank == nullptr) {
      slot.bank = new std::string(bank);
      slot.role = role;
      slot.client = client;
    }
    if (slot.client == client && *slot.bank == bank && slot.role == role) return index;
  }
  Fail(Code::kOutOfMemory, "this process has made {} allocators, which is the limit. Use one again",
       kSlots);
}

bool ConnectOwnSlot() {
  mtier_client* client = nullptr;
  if (mtier_connect(nullptr, &client) != MTIER_OK) return false;
  {
    const NoFork no_fork;
    if (own_slot.bank == nullptr) {
      own_slot.bank = new std::string(Trim(Environment("MTIER_BANK")));
      own_slot.client = std::exchange(client, nullptr);
    }
  }
  mtier_disconnect(client);
  return true;
}

}  // namespace

void mtier::client::DetachAllocators(mtier_client* client) {
  for (Slot& slot : slots) {
    if (slot.client == client) slot.client = nullptr;
  }
}

mtier_status mtier_get_allocator(mtier_client* client, const char* bank, uint32_t flags,
                                 mtier_allocator* allocator) {
  return Guard([&] {
    if ((flags & ~MTIER_SOLE_ALLOCATOR) != 0) RefuseUnknownOption();
    const std::string_view text = BankText(bank);
    CheckAddressable(SessionOf(client).supplier().FindBank(text, kHost).front());
    const Role role = flags == MTIER_SOLE_ALLOCATOR ? Role::kSole : Role::kPool;
    Fill(allocator, kFunctions.at(SlotFor(client, text, role)));
  });
}

void* mtier_cuda_malloc(size_t size, int device, void* stream) {
  if (size == 0 || own_slot.client != nullptr || ConnectOwnSlot()) {
    return Allocate(own_slot, size, device, stream);
  }
  PrintFailure();
  return nullptr;
}

void mtier_cuda_free(void* pointer, size_t, int, void* stream) { Free(own_slot, pointer, stream); }

void mtier_cuda_record_stream(void* pointer, void* stream) {
  RecordStream(own_slot, pointer, stream);
}
