#include "common/wire/ucx_plugin/registrar.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <shared_mutex>

#include "common/wire/rdma.h"

namespace mtier::wire::ucx {
namespace {

// At exit UCX frees its globals under any thread that is still using them.
std::shared_mutex& exit_mutex = *new std::shared_mutex;
bool has_exited = false;
const pid_t owner = getpid();

std::atomic<uint64_t> registered_bytes = 0;

// A forked child shares its parent's devices, and must leave them alone.
void UnlessExited(const auto& call) {
  if (getpid() != owner) return;
  const std::shared_lock lock(exit_mutex);
  if (!has_exited) call();
}

void NoteExit() {
  if (getpid() != owner) return;
  const std::lock_guard lock(exit_mutex);
  has_exited = true;
}

class ContextRegistrar final : public Registrar {
 public:
  explicit ContextRegistrar(ucp_context_h context) : context_(context) {}

  std::shared_ptr<void> Register(std::span<const std::byte> memory) const override {
    const ucp_mem_map_params_t params{
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = const_cast<std::byte*>(memory.data()),
        .length = memory.size()};
    ucp_mem_h handle = nullptr;
    ucs_status_t status = UCS_ERR_EXCEEDS_LIMIT;
    if (MayLock(2 * (registered_bytes += memory.size()))) {
      UnlessExited([&] { status = ucp_mem_map(context_, &params, &handle); });
    }
    if (status != UCS_OK) {
      registered_bytes -= memory.size();
      return nullptr;
    }
    return {handle, [context = context_, size = memory.size()](ucp_mem_h mapped) {
              UnlessExited([&] { ucp_mem_unmap(context, mapped); });
              registered_bytes -= size;
            }};
  }

 private:
  ucp_context_h context_;
};

}  // namespace

std::unique_ptr<const Registrar> NewRegistrar(ucp_context_h context) {
  // Only now, so that it runs before the handlers of the drivers that UCX has loaded.
  [[maybe_unused]] static const int kHooked = std::atexit(NoteExit);
  return std::make_unique<ContextRegistrar>(context);
}

}  // namespace mtier::wire::ucx
