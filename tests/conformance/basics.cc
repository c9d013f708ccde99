// Finding functions, describing the device, contexts, and what is left of CUDA after a fork.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <string>
#include <thread>
#include <utility>

#include "tests/conformance/groups.h"
#include "tests/conformance/support.h"

namespace conformance {
namespace {

void AnswerLookUp(const std::string& name, const char* symbol, int version) {
  void* function = static_cast<void*>(&function);
  const CUresult result =
      cu.GetProcAddress(symbol, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  if (result != CUDA_SUCCESS) {
    Answer(name, result);
  } else {
    Answer(name, function == nullptr ? "null" : "a function");
  }
}

bool ContextIsActive() {
  unsigned flags = 0;
  int active = 0;
  REQUIRE(cu.DevicePrimaryCtxGetState(0, &flags, &active));
  return active != 0;
}

void AskWithoutContext() {
  CUdeviceptr address = 0;
  CUstream stream = nullptr;
  CUevent event = nullptr;
  CUcontext context = nullptr;
  size_t free = 0;
  size_t total = 0;
  Answer("context.none.allocate", cu.MemAlloc(&address, kBuffer));
  Answer("context.none.memory_info", cu.MemGetInfo(&free, &total));
  Answer("context.none.create_stream", cu.StreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  Answer("context.none.create_event", cu.EventCreate(&event, CU_EVENT_DISABLE_TIMING));
  Answer("context.none.register_host_memory", Register(SharedMemory(kBuffer), kBuffer));
  Answer("context.none.pop", cu.CtxPopCurrent(&context));

  const auto handle = Create(Granularity(), kFd);
  int fd = -1;
  Answer("context.none.export_vmm", cu.MemExportToShareableHandle(&fd, handle, kFd, 0));
  Answer("context.none.release_vmm", cu.MemRelease(handle));
  AnswerWhether("context.created_by_vmm_calls", ContextIsActive());
}

}  // namespace

void AskLoader() {
  int version = 0;
  int count = 0;
  Answer("loader.version_before_init", cu.DriverGetVersion(&version));
  Answer("info.loader.driver_version", std::to_string(version));
  Answer("loader.count_devices_before_init", cu.DeviceGetCount(&count));
  AnswerLookUp("loader.version_above_the_drivers", "cuInit", version + 1000);
  AnswerLookUp("loader.unknown_symbol", "cuNoSuchFunction", 12000);
  AnswerLookUp("loader.symbol_newer_than_the_version", "cuMemCreate", 10000);
  AnswerLookUp("loader.name_with_a_suffix", "cuMemAlloc_v2", 12000);
  AnswerWhether("info.loader.synchronize_changes_at_13000",
                version >= 13000 && LookUp("cuCtxSynchronize", 13000) !=
                                        reinterpret_cast<void*>(cu.CtxSynchronize));
  Answer("loader.init_with_flags", cu.Init(1));
}

void AskDevice() {
  REQUIRE(cu.Init(0));
  int count = 0;
  char name[256] = {};
  REQUIRE(cu.DeviceGetCount(&count));
  REQUIRE(cu.DeviceGetName(name, sizeof name, 0));
  Answer("info.device.count", std::to_string(count));
  Answer("info.device.name", name);
  Answer("info.device.granularity", std::to_string(Granularity()));
  const std::pair<const char*, CUdevice_attribute> attributes[] = {
      {"vmm", CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED},
      {"fd_handles", CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED},
      {"fabric_handles", CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED},
      {"host_pointer", CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM},
      {"host_page_tables", CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES},
      {"read_only_register", CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED},
      {"numa_node", CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID},
      {"compute_mode", CU_DEVICE_ATTRIBUTE_COMPUTE_MODE},
  };
  for (const auto& [label, attribute] : attributes) {
    int value = 0;
    const bool known = cu.DeviceGetAttribute(&value, attribute, 0) == CUDA_SUCCESS;
    Answer(std::string("info.device.") + label, known ? std::to_string(value) : "unknown");
  }
  CUdevice device = 0;
  int can = 0;
  Answer("device.ordinal_past_the_last", cu.DeviceGet(&device, count));
  AnswerWhether("device.is_its_own_peer",
                cu.DeviceCanAccessPeer(&can, 0, 0) == CUDA_SUCCESS && can != 0);
}

void AskContext() {
  REQUIRE(cu.Init(0));
  AskWithoutContext();

  CUcontext context = nullptr;
  CUcontext seen = nullptr;
  REQUIRE(cu.DevicePrimaryCtxRetain(&context, 0));
  REQUIRE(cu.CtxGetCurrent(&seen));
  AnswerWhether("context.retain_makes_it_current", seen != nullptr);
  REQUIRE(cu.CtxSetCurrent(context));
  REQUIRE(cu.CtxPushCurrent(context));
  REQUIRE(cu.CtxPopCurrent(&seen));
  REQUIRE(cu.CtxGetCurrent(&seen));
  AnswerWhether("context.pop_restores_the_previous", seen == context);

  CUstream stream = MakeStream();
  CUevent event = Record(stream);
  REQUIRE(cu.StreamSynchronize(stream));
  std::thread([&] {
    cu.CtxGetCurrent(&seen);
    AnswerWhether("context.new_thread_has_one", seen != nullptr);
    Answer("context.none.query_event", cu.EventQuery(event));
    Answer("context.none.synchronize_stream", cu.StreamSynchronize(stream));
    Answer("context.none.synchronize_null_stream", cu.StreamSynchronize(nullptr));
  }).join();

  CUdeviceptr address = 0;
  REQUIRE(cu.DevicePrimaryCtxRelease(0));
  AnswerWhether("context.active_after_last_release", ContextIsActive());
  Answer("context.allocate_after_last_release", cu.MemAlloc(&address, kBuffer));
}

void AskFork() {
  UseDevice();
  const CUdeviceptr memory = Allocate();
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    alarm(10);
    CUdeviceptr address = 0;
    Answer("fork.child_allocates", cu.MemAlloc(&address, kBuffer));
    Answer("fork.child_initializes", cu.Init(0));
    std::_Exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  Fill(memory, kBuffer, 1);
  AnswerWhether("fork.parent_still_works", Holds(memory, kBuffer, 1));
}

}  // namespace conformance
