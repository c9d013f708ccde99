// Memory that crosses processes, by each kind of handle, and what is left when its exporter dies.
// Whether fabric handles are permitted is up to the machine, so those answers are information.
#include <fcntl.h>
#include <unistd.h>

#include <cstdint>

#include "tests/conformance/exporter.h"
#include "tests/conformance/groups.h"
#include "tests/conformance/support.h"

namespace conformance {
namespace {

constexpr unsigned char kMark = 0x5A;

CUresult ImportFd(CUmemGenericAllocationHandle& handle, int fd) {
  return cu.MemImportFromShareableHandle(&handle, reinterpret_cast<void*>(intptr_t{fd}), kFd);
}

// As the daemon exports: with no context and no mapping.
Offer OfferFd() {
  REQUIRE(cu.Init(0));
  Offer offer;
  REQUIRE(cu.MemExportToShareableHandle(&offer.fd, Create(Granularity(), kFd), kFd, 0));
  AnswerWhether("fd.exported_with_close_on_exec", (fcntl(offer.fd, F_GETFD) & FD_CLOEXEC) != 0);
  return offer;
}

Offer OfferFabricAndFd() {
  REQUIRE(cu.Init(0));
  Offer offer;
  const auto properties = DeviceProperties(kFd | kFabric);
  CUmemGenericAllocationHandle handle = 0;
  offer.result = cu.MemCreate(&handle, Granularity(), &properties, 0);
  if (offer.result != CUDA_SUCCESS) return offer;
  Answer("info.fabric.export", cu.MemExportToShareableHandle(&offer.fabric, handle, kFabric, 0));
  Answer("info.fabric.export_as_fd_too", cu.MemExportToShareableHandle(&offer.fd, handle, kFd, 0));
  return offer;
}

CUresult Open(CUdeviceptr& address, const CUipcMemHandle& handle) {
  return cu.IpcOpenMemHandle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

Offer OfferIpc() {
  UseDevice();
  Offer offer;
  const CUdeviceptr memory = Allocate();
  Fill(memory, kBuffer, kMark);
  REQUIRE(cu.IpcGetMemHandle(&offer.ipc, memory));
  CUdeviceptr opened = 0;
  Answer("ipc.open_in_the_exporter", Open(opened, offer.ipc));
  return offer;
}

}  // namespace

void AskFdSharing() {
  Exporter exporter(OfferFd);
  const int fd = exporter.offer().fd;
  UseDevice();
  const size_t size = Granularity();
  CUmemGenericAllocationHandle handle = 0;
  Answer("fd.import_in_another_process", ImportFd(handle, fd));
  AnswerWhether("fd.import_leaves_the_descriptor_open", fcntl(fd, F_GETFD) >= 0);
  int again = -1;
  Answer("fd.export_an_imported_handle", cu.MemExportToShareableHandle(&again, handle, kFd, 0));
  if (again >= 0) close(again);
  CUdeviceptr address = Map(handle, size);
  Fill(address, size, kMark);

  exporter.Kill();
  AnswerWhether("fd.mapping_outlives_the_exporter", Holds(address, size, kMark));
  REQUIRE(cu.MemUnmap(address, size));
  REQUIRE(cu.MemRelease(handle));
  const CUresult imported = ImportFd(handle, fd);
  Answer("fd.import_after_the_exporter_died", imported);
  REQUIRE(imported);
  close(fd);
  address = Map(handle, size);
  AnswerWhether("fd.descriptor_alone_kept_the_bytes", Holds(address, size, kMark));
  Answer("fd.import_an_ordinary_descriptor", ImportFd(handle, open("/dev/null", O_RDWR)));
}

void AskFabricSharing() {
  Exporter exporter(OfferFabricAndFd);
  Offer offer = exporter.offer();
  Answer("info.fabric.create_with_fd_too", offer.result);
  if (offer.result != CUDA_SUCCESS) return;
  close(offer.fd);  // It would keep the memory alive by itself.
  UseDevice();
  const size_t size = Granularity();
  CUmemGenericAllocationHandle handle = 0;
  const CUresult imported = cu.MemImportFromShareableHandle(&handle, &offer.fabric, kFabric);
  Answer("info.fabric.import_in_another_process", imported);
  if (imported != CUDA_SUCCESS) return;
  const CUdeviceptr address = Map(handle, size);
  Fill(address, size, kMark);

  exporter.Kill();
  AnswerWhether("info.fabric.mapping_outlives_the_exporter", Holds(address, size, kMark));
  REQUIRE(cu.MemUnmap(address, size));
  REQUIRE(cu.MemRelease(handle));
  Answer("info.fabric.import_after_every_holder_is_gone",
         cu.MemImportFromShareableHandle(&handle, &offer.fabric, kFabric));
}

void AskIpcSharing() {
  Exporter exporter(OfferIpc);
  const CUipcMemHandle& offered = exporter.offer().ipc;
  UseDevice();
  CUipcMemHandle handle{};
  const size_t size = Granularity();
  Answer("ipc.export_vmm_memory", cu.IpcGetMemHandle(&handle, Map(Create(size), size)));

  CUdeviceptr first = 0;
  CUdeviceptr second = 0;
  Answer("ipc.open_in_another_process", Open(first, offered));
  AnswerWhether("ipc.importer_sees_the_bytes", Holds(first, kBuffer, kMark));
  REQUIRE(Open(second, offered));
  AnswerWhether("ipc.second_open_gives_the_same_address", first == second);
  REQUIRE(cu.IpcCloseMemHandle(second));
  AnswerWhether("ipc.readable_until_the_last_close", Holds(first, kBuffer, kMark));
  Answer("ipc.last_close", cu.IpcCloseMemHandle(first));

  // Only now: the exporter's death while the memory is open is undefined.
  exporter.Kill();
  Answer("ipc.open_after_the_exporter_died", Open(first, offered));
}

}  // namespace conformance
