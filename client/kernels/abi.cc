// The C ABI of libmtier_kernels.
#include <algorithm>

#include "client/base/guard.h"
#include "client/kernels/kernel.h"
#include "client/kernels/l2.h"
#include "client/kernels/launch.h"
#include "common/cuda/driver.h"
#include "common/protocol.h"
#include "mtier/kernels.h"

using namespace mtier;
using namespace mtier::client;
using kernels::L2Cache;

static_assert(MTIER_MAX_SMS == device::kMaxSms);

const char* mtier_kernels_last_error() { return LastError(); }

mtier_status mtier_create_kernel(const char* source, uint32_t architecture, mtier_kernel* kernel) {
  return Guard([&] {
    constexpr uint32_t kNewest = 9999;
    if (architecture > kNewest) {
      Fail(Code::kInvalidArgument, "{} is not an architecture. Give 90 for sm_90", architecture);
    }
    Required(kernel, "kernel");
    *kernel = kernels::Kernel::Create(Required(source, "source"), static_cast<int>(architecture));
  });
}

mtier_status mtier_launch_kernel(mtier_kernel kernel, const mtier_launch* launch) {
  return Guard([&] {
    static constexpr mtier_launch kDefaults = MTIER_LAUNCH_INIT;
    kernels::Launch(kernel,
                    CheckedOptions(Required(launch, "launch"), kDefaults, MTIER_WRONG_SIDE));
  });
}

mtier_status mtier_launch_cast(void* to, mtier_dtype to_dtype, const void* from,
                               mtier_dtype from_dtype, uint64_t count, uint32_t forced_sm_per_side,
                               const mtier_stream* stream) {
  return Guard([&] {
    kernels::LaunchCast(to, to_dtype, from, from_dtype, count, forced_sm_per_side,
                        *Required(stream, "stream"));
  });
}

mtier_status mtier_describe_sides(int32_t device, mtier_sides_info* info) {
  return Guard([&] {
    const cuda::DeviceScope scope(device);
    const kernels::Sides& sides = L2Cache::Of(device).sides();
    mtier_sides_info record = {.sm_count = static_cast<uint32_t>(sides.sm_sides.size()),
                               .mask = sides.mask,
                               .unclear = sides.clear() ? nullptr : sides.unclear.c_str()};
    std::copy_n(sides.sm_sides.begin(), std::min<size_t>(record.sm_count, MTIER_MAX_SMS),
                record.sm_sides);
    Fill(info, record);
  });
}

mtier_status mtier_probe_pages(int32_t device, void* address, uint64_t bytes) {
  return Guard([&] {
    if (bytes > kMaxBytes) Fail(Code::kInvalidArgument, "{} bytes are over the limit", bytes);
    const cuda::DeviceScope scope(device);
    L2Cache::Of(device).ProbePages(reinterpret_cast<uintptr_t>(Required(address, "address")),
                                   bytes);
  });
}

void mtier_forget_pages(int32_t device, void* address) {
  Guard([&] { L2Cache::Of(device).ForgetPages(reinterpret_cast<uintptr_t>(address)); });
}
