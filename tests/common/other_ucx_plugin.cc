// A plug-in that is left over from another version.
#include "common/wire/ucx_plugin/api.h"

const mtier::wire::ucx::Plugin* mtier_ucx_plugin() {
  static constexpr mtier::wire::ucx::Plugin kPlugin = {.version = "0.0.1/0"};
  return &kPlugin;
}
