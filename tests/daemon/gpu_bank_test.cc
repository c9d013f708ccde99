// GPU banks, on the fake driver.
#include "common/cuda/driver.h"
#include "common/sizes.h"
#include "tests/common/support.h"
#include "tests/daemon/bank_contract.h"
#include "tests/fake_cuda/control.h"

namespace mtier::daemon {
namespace {

using cuda::Check;

void VisitDevice(CUdeviceptr address, uint64_t size, const Visit& visit) {
  visit({static_cast<unsigned char*>(fake_cuda_backing(address)), size});
}

void Import(const Handle& handle, uint64_t size, const Visit& visit) {
  const cuda::DeviceScope scope(0);
  std::string fabric = handle.bytes;
  void* descriptor = reinterpret_cast<void*>(static_cast<intptr_t>(handle.descriptor.get()));
  CUmemGenericAllocationHandle memory = 0;
  Check(cuMemImportFromShareableHandle(&memory, handle.descriptor ? descriptor : fabric.data(),
                                       handle.descriptor ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                                                         : CU_MEM_HANDLE_TYPE_FABRIC),
        "import");
  CUdeviceptr address = 0;
  Check(cuMemAddressReserve(&address, size, 0, 0, 0), "reserve");
  Check(cuMemMap(address, size, 0, memory, 0), "map");
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  Check(cuMemSetAccess(address, size, &access, 1), "set access");
  VisitDevice(address, size, visit);
  Check(cuMemUnmap(address, size), "unmap");
  Check(cuMemAddressFree(address, size), "free");
  Check(cuMemRelease(memory), "release");
}

void OpenIpc(const Handle& handle, uint64_t size, const Visit& visit) {
  const cuda::DeviceScope scope(0);
  CUipcMemHandle ipc{};
  handle.bytes.copy(ipc.reserved, sizeof ipc.reserved);
  CUdeviceptr address = 0;
  Check(cuIpcOpenMemHandle(&address, ipc, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), "open");
  VisitDevice(address, size, visit);
  Check(cuIpcCloseMemHandle(address), "close");
}

uint64_t BytesOnDevice() {
  const cuda::DeviceScope scope(0);
  size_t free = 0;
  size_t total = 0;
  Check(cuMemGetInfo(&free, &total), "count");
  EXPECT_EQ(fake_cuda_take_violations(nullptr, 0), 0);
  return total - free;
}

Subject Gpu(const char* name, const char* spec, v1::HandleType type) {
  return {name, [spec] { return spec; }, type, type == v1::HANDLE_TYPE_CUDA_IPC ? OpenIpc : Import,
          BytesOnDevice};
}

INSTANTIATE_TEST_SUITE_P(
    FakeGpu, BankContract,
    testing::Values(Gpu("fd", "kind=gpu,handle=fd", v1::HANDLE_TYPE_CUDA_FD),
                    Gpu("fabric", "kind=gpu,handle=fabric", v1::HANDLE_TYPE_CUDA_FABRIC),
                    Gpu("ipc", "kind=gpu,handle=ipc", v1::HANDLE_TYPE_CUDA_IPC)),
    testing::PrintToStringParamName());

TEST(FakeGpuBank, OnlyLegacyIpcMakesAContext) {
  cuda::Api();
  const uint64_t before = fake_cuda_live("contexts");
  for (const std::string handle : {"auto", "fabric", "fd"}) {
    const auto bank = StartBank("kind=gpu,device=1,size=8MiB,handle=" + handle);
    EXPECT_TRUE(bank->ReachableFrom(cuda::DeviceUuid(0)));
    const auto segment = bank->Create(2 * kMiB, {});
    for (const v1::HandleType type : bank->facts().handle_types) segment->Export(type);
    EXPECT_EQ(fake_cuda_live("contexts"), before) << handle;
  }
  StartBank("kind=gpu,device=1,size=8MiB,handle=ipc");
  EXPECT_EQ(fake_cuda_live("contexts"), before + 1);
}

TEST(FakeGpuBank, WaitsForTheDriverOnlyJustAfterASegmentEnded) {
  const auto bank = StartBank("kind=gpu,size=8MiB");
  fake_cuda_fail("cuMemCreate", CUDA_ERROR_OUT_OF_MEMORY, 0, 1);
  EXPECT_TRUE(test::Fails([&] { bank->Create(2 * kMiB, {}); }, Code::kOutOfMemory, {"nvidia-smi"}));
  bank->Create(2 * kMiB, {});
  fake_cuda_fail("cuMemCreate", CUDA_ERROR_OUT_OF_MEMORY, 0, 2);
  EXPECT_NO_THROW(bank->Create(2 * kMiB, {}));
}

TEST(FakeGpuBank, IpcMemoryThatCannotBeClearedIsFreedAndNotGranted) {
  const auto bank = StartBank("kind=gpu,size=8MiB,handle=ipc");
  fake_cuda_fail("cuMemsetD8Async", CUDA_ERROR_UNKNOWN, 0, 1);
  EXPECT_TRUE(test::Fails([&] { bank->Create(2 * kMiB, {}); }, Code::kInternal, {"clear"}));
  EXPECT_EQ(BytesOnDevice(), 0);
}

}  // namespace
}  // namespace mtier::daemon
