// A program built against the first release gives its structs these sizes, for good.
#include "client/base/guard.h"

namespace mtier::client {

static_assert(kFirstSize<mtier_connect_options> == 32);
static_assert(kFirstSize<mtier_allocate_options> == 16);
static_assert(kFirstSize<mtier_transfer_options> == 32);
static_assert(kFirstSize<mtier_attach_options> == 24);
static_assert(kFirstSize<mtier_launch> == 80);
static_assert(kFirstSize<mtier_tensor> == 56);
static_assert(kFirstSize<mtier_manifest> == 32);
static_assert(kFirstSize<mtier_block_info> == 32);
static_assert(kFirstSize<mtier_usage> == 80);
static_assert(kFirstSize<mtier_device_info> == 336);
static_assert(kFirstSize<mtier_allocator> == 32);
static_assert(kFirstSize<mtier_sides_info> == 536);

}  // namespace mtier::client
