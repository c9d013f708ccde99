// Registered host memory, and the copies, single and batched, that reach it.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "tests/conformance/groups.h"
#include "tests/conformance/support.h"

namespace conformance {
namespace {

bool AllAre(const unsigned char* bytes, size_t size, unsigned char value) {
  return static_cast<size_t>(std::count(bytes, bytes + size, value)) == size;
}

CUdeviceptr DeviceAddress(void* pointer) {
  CUdeviceptr address = 0;
  REQUIRE(cu.MemHostGetDevicePointer(&address, pointer, 0));
  return address;
}

void AskReadOnlyPages() {
  unsigned char* pages = SharedMemory(2 * kBuffer);
  REQUIRE(mprotect(pages, 2 * kBuffer, PROT_READ) == 0);
  Answer("host.register_read_only_pages_for_writing", Register(pages, kBuffer));
  Answer("info.host.register_read_only_pages_for_reading",
         Register(pages + kBuffer, kBuffer, CU_MEMHOSTREGISTER_READ_ONLY));
}

// Two copies, with one set of attributes.
struct Batch {
  std::array<CUdeviceptr, 2> targets;
  std::array<CUdeviceptr, 2> sources;
  std::array<size_t, 2> sizes;
  CUstream stream;
  CUmemcpySrcAccessOrder order = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  size_t start = 0;
};

CUresult Run(Batch batch) {
  CUmemcpyAttributes attributes{};
  attributes.srcAccessOrder = batch.order;
  const auto call = [&](auto function, auto... failed) {
    return Completed(function(batch.targets.data(), batch.sources.data(), batch.sizes.data(), 2,
                              &attributes, &batch.start, 1, failed..., batch.stream),
                     batch.stream);
  };
  if (void* newer = LookUp("cuMemcpyBatchAsync", 13000)) {
    return call(reinterpret_cast<PFN_cuMemcpyBatchAsync_v13000>(newer));
  }
  void* older = LookUp("cuMemcpyBatchAsync", 12080);
  size_t failed = 0;
  return call(reinterpret_cast<PFN_cuMemcpyBatchAsync_v12080>(older), &failed);
}

}  // namespace

void AskHostMemory() {
  UseDevice();
  CUstream stream = MakeStream();
  const CUdeviceptr device = Allocate();
  Fill(device, kBuffer, 4);
  const auto copy_to = [&](unsigned char* target) {
    return Completed(cu.MemcpyAsync(AddressOf(target), device, kBuffer, stream), stream);
  };

  // Two registrations side by side, and then plain memory.
  unsigned char* first = SharedMemory(3 * kBuffer);
  unsigned char* second = first + kBuffer;
  unsigned char* plain = second + kBuffer;
  Answer("host.register_a_memfd", Register(first, kBuffer));
  Answer("host.register_twice", Register(first, kBuffer));
  Answer("host.register_overlapping", Register(first + kBuffer / 2, kBuffer));
  Answer("host.register_next_to_another", Register(second, kBuffer));
  AnswerWhether("info.host.device_address_is_the_hosts", DeviceAddress(first) == AddressOf(first));
  CUdeviceptr address = 0;
  Answer("host.device_address_of_plain_memory", cu.MemHostGetDevicePointer(&address, plain, 0));
  REQUIRE(copy_to(first));
  AnswerWhether("host.copy_arrives", AllAre(first, kBuffer, 4));
  Answer("host.copy_across_two_registrations", copy_to(first + kBuffer / 2));
  Answer("host.copy_running_into_plain_memory", copy_to(second + kBuffer / 2));
  Answer("host.copy_nothing", cu.MemcpyAsync(AddressOf(first), device, 0, stream));

  std::memset(plain, 0, kBuffer);
  REQUIRE(cu.MemcpyAsync(AddressOf(plain), device, kBuffer, stream));
  AnswerWhether("host.copy_to_plain_memory_is_done_on_return", AllAre(plain, kBuffer, 4));
  REQUIRE(cu.StreamSynchronize(stream));

  Answer("host.unregister_plain_memory", cu.MemHostUnregister(plain));
  Answer("host.unregister_from_the_middle", cu.MemHostUnregister(second + kBuffer / 2));
  REQUIRE(cu.MemHostUnregister(first));
  Answer("host.register_again_after_unregister", Register(first, kBuffer));
  AskReadOnlyPages();
}

void AskBatch() {
  UseDevice();
  REQUIRE(LookUp("cuMemcpyBatchAsync", 12080) != nullptr);
  constexpr size_t kHalf = kBuffer / 2;
  unsigned char* host = SharedMemory(kBuffer);
  REQUIRE(Register(host, kBuffer));
  const CUdeviceptr target = DeviceAddress(host);
  const CUdeviceptr source = Allocate();
  Fill(source, kHalf, 5);
  Fill(source + kHalf, kHalf, 6);

  const Batch swap = {
      {target, target + kHalf}, {source + kHalf, source}, {kHalf, kHalf}, MakeStream()};
  Answer("batch.two_copies", Run(swap));
  AnswerWhether("batch.both_arrive", AllAre(host, kHalf, 6) && AllAre(host + kHalf, kHalf, 5));
  const auto run_with = [&](auto change) {
    Batch batch = swap;
    change(batch);
    return Run(batch);
  };
  Answer("batch.on_the_null_stream", run_with([](Batch& b) { b.stream = nullptr; }));
  Answer("batch.without_an_access_order",
         run_with([](Batch& b) { b.order = CU_MEMCPY_SRC_ACCESS_ORDER_INVALID; }));
  Answer("batch.attributes_not_from_the_first_copy", run_with([](Batch& b) { b.start = 1; }));
  Answer("batch.with_an_empty_copy", run_with([](Batch& b) { b.sizes[1] = 0; }));
  Answer("batch.with_plain_memory",
         run_with([](Batch& b) { b.targets[1] = AddressOf(SharedMemory(kHalf)); }));
}

}  // namespace conformance
