// Virtual memory management within one process. A call that should be refused gets a reservation
// of its own, so that a driver which accepts it does not change the later answers.
#include "tests/conformance/groups.h"
#include "tests/conformance/support.h"

namespace conformance {
namespace {

void AskCreation(size_t unit) {
  CUmemGenericAllocationHandle handle = 0;
  auto properties = DeviceProperties(kFd);
  Answer("vmm.create_half_a_granule", cu.MemCreate(&handle, unit / 2, &properties, 0));
  Answer("vmm.create_nothing", cu.MemCreate(&handle, 0, &properties, 0));
  Answer("vmm.create_with_flags", cu.MemCreate(&handle, unit, &properties, 1));
  properties.location.type = CU_MEM_LOCATION_TYPE_HOST;
  Answer("vmm.create_shareable_on_plain_host", cu.MemCreate(&handle, unit, &properties, 0));
  int fd = -1;
  Answer("vmm.export_a_type_not_requested",
         cu.MemExportToShareableHandle(&fd, Create(unit), kFd, 0));
}

void AskMapping(size_t unit) {
  const size_t size = 2 * unit;
  const auto handle = Create(size);
  CUdeviceptr address = 0;
  Answer("vmm.reserve_with_odd_alignment", cu.MemAddressReserve(&address, size, 3 * unit, 0, 0));
  Answer("vmm.free_part_of_a_reservation", cu.MemAddressFree(Reserve(size), unit));
  Answer("vmm.map_with_offset", cu.MemMap(Reserve(size), unit, unit, handle, 0));
  Answer("vmm.map_part_of_a_handle", cu.MemMap(Reserve(size), unit, 0, handle, 0));
  Answer("vmm.map_at_an_unaligned_address",
         cu.MemMap(Reserve(2 * size) + unit / 2, size, 0, handle, 0));
  Answer("vmm.map_over_a_mapping", cu.MemMap(Map(handle, size), size, 0, handle, 0));
  Answer("vmm.grant_access_to_unmapped_range", Grant(Reserve(size), size));
  Answer("vmm.unmap_part_of_a_mapping", cu.MemUnmap(Map(handle, size), unit));
  Answer("vmm.free_a_mapped_reservation", cu.MemAddressFree(Map(handle, size), size));

  address = Map(handle, size);
  Fill(address, size, 1);
  REQUIRE(cu.MemUnmap(address, size));
  Answer("vmm.map_again_at_the_same_address", cu.MemMap(address, size, 0, handle, 0));
  REQUIRE(Grant(address, size));
  Answer("vmm.release_while_mapped", cu.MemRelease(handle));
  AnswerWhether("vmm.bytes_outlive_remap_and_release", Holds(address, size, 1));
}

void AskNeighbours(size_t unit) {
  const size_t size = 2 * unit;
  const CUdeviceptr address = Reserve(size);
  REQUIRE(cu.MemMap(address, unit, 0, Create(unit), 0));
  REQUIRE(cu.MemMap(address + unit, unit, 0, Create(unit), 0));
  Answer("vmm.one_grant_covers_two_mappings", Grant(address, size));
  const CUdeviceptr source = Allocate(size);
  Fill(source, size, 2);
  Answer("vmm.copy_across_two_mappings",
         Completed(cu.MemcpyAsync(address, source, size, nullptr), nullptr));
  AnswerWhether("vmm.copy_across_two_mappings_arrives", Holds(address, size, 2));
  Answer("vmm.one_unmap_covers_two_mappings", cu.MemUnmap(address, size));
}

}  // namespace

void AskVmm() {
  UseDevice();
  const size_t unit = Granularity();
  AskCreation(unit);
  AskMapping(unit);
  AskNeighbours(unit);
}

void AskCopyWithoutAccess() {
  UseDevice();
  const size_t size = Granularity();
  const CUdeviceptr address = Reserve(size);
  REQUIRE(cu.MemMap(address, size, 0, Create(size), 0));
  Answer("no_access.copy_to_the_mapping",
         Completed(cu.MemcpyAsync(address, Allocate(size), size, nullptr), nullptr));
  Answer("no_access.context_afterwards", cu.CtxSynchronize());
}

void AskCopyToReadOnly() {
  UseDevice();
  const size_t size = Granularity();
  const CUdeviceptr address = Map(Create(size), size);
  Fill(address, size, 3);
  REQUIRE(Grant(address, size, CU_MEM_ACCESS_FLAGS_PROT_READ));
  AnswerWhether("read_only.mapping_can_be_read", Holds(address, size, 3));
  Answer("read_only.copy_to_the_mapping",
         Completed(cu.MemcpyAsync(address, Allocate(size), size, nullptr), nullptr));
  Answer("read_only.context_afterwards", cu.CtxSynchronize());
}

}  // namespace conformance
