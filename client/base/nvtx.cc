#include "client/base/nvtx.h"

#ifdef MTIER_HAS_NVTX
#include <nvtx3/nvToolsExt.h>

#include <atomic>

#include "client/base/fork.h"
#endif

namespace mtier::client {

#ifdef MTIER_HAS_NVTX

namespace {

// Not a function's static, whose guard a fork could leave locked. Making it twice does no harm.
std::atomic<bool> made = false;
std::atomic<nvtxDomainHandle_t> domain = nullptr;

nvtxDomainHandle_t Domain() {
  if (!made) {
    const NoFork no_fork;  // a child would wait for ever for NVTX to finish starting
    domain = nvtxDomainCreateA("mtier");
    made = true;
  }
  return domain;
}

}  // namespace

NvtxRange::NvtxRange(const char* name, uint64_t bytes) {
  nvtxEventAttributes_t event{.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE};
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  event.payloadType = bytes > 0 ? NVTX_PAYLOAD_TYPE_UNSIGNED_INT64 : NVTX_PAYLOAD_UNKNOWN;
  event.payload.ullValue = bytes;
  nvtxDomainRangePushEx(Domain(), &event);
}

NvtxRange::~NvtxRange() { nvtxDomainRangePop(Domain()); }

#else

NvtxRange::NvtxRange(const char*, uint64_t) {}
NvtxRange::~NvtxRange() = default;

#endif

}  // namespace mtier::client
