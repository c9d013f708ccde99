// Whether host banks can have huge pages, found by asking for one as the daemon does.
#include <sys/mman.h>

#include <cerrno>

#include "client/ctl/doctor/checks.h"
#include "common/failure.h"
#include "common/fd.h"
#include "common/mapping.h"

namespace mtier::ctl {
namespace {

constexpr const char* kSetting = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";

// Returns 0 or an errno value.
int TryOne() {
  const Fd memfd(memfd_create("mtierctl", MFD_CLOEXEC));
  if (!memfd || ftruncate(memfd.get(), kHugePageBytes) != 0) return errno;
  const Mapping page(memfd.get(), kHugePageBytes);
  *static_cast<volatile std::byte*>(page.data()) = std::byte{0};
  return madvise(page.data(), page.size(), kCollapse) == 0 ? 0 : errno;
}

Finding Examine() {
  if (Contains(ReadText(kSetting), "[deny]")) {
    return {Level::kWarning,
            "huge pages",
            "shmem_enabled is deny, so host banks use small pages, which are slower to map",
            "Any other setting will do. Then restart mtierd.",
            {fmt::format("echo never | sudo tee {}", kSetting)}};
  }
  const int error = TryOne();
  if (error == 0) return {Level::kOk, "huge pages", "host banks can have them"};
  if (error == ENOMEM || error == EAGAIN || error == EBUSY) {
    return {Level::kNote,
            "huge pages",
            "the kernel has them, but none free just now",
            "If that lasts, compact the memory:",
            {"echo 1 | sudo tee /proc/sys/vm/compact_memory"}};
  }
  return {Level::kWarning, "huge pages",
          fmt::format("MADV_COLLAPSE is refused ({}), so host banks use small pages, which are "
                      "slower to map",
                      ErrnoText(error)),
          "Run Linux 6.1 or later, built with CONFIG_TRANSPARENT_HUGEPAGE."};
}

}  // namespace

void CheckHugePages(Findings& findings) { findings.push_back(Examine()); }

}  // namespace mtier::ctl
