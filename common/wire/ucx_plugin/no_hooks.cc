// Keeps UCX's memory hooks out of the process. As libucs loads, it rewrites glibc's mmap and its
// like, and tests them by moving the end of the heap. That is safe only in a process of one thread:
// another that is in malloc can have its memory unmapped.
//
// UCX_MEM_EVENTS=no would stop it, but setenv is no safer among threads. So the plug-in, which the
// loader searches before its dependencies, stands in for the call that hands that setting to
// libucm. This runs before the plug-in's constructors, and not at all if UCX is loaded already.
#include <dlfcn.h>
#include <ucm/api/ucm.h>

namespace {

using TakeOptions = void (*)(const ucm_global_config_t*);

TakeOptions Original(const char* name) {
  return reinterpret_cast<TakeOptions>(dlsym(RTLD_NEXT, name));
}

// In place, since the size of the options depends on UCX's version.
void TurnOff(const ucm_global_config_t* options) {
  if (options != nullptr) const_cast<ucm_global_config_t*>(options)->enable_events = 0;
}

}  // namespace

extern "C" void ucm_set_global_opts(const ucm_global_config_t* ucm_opts) {
  TurnOff(ucm_opts);
  Original("ucm_set_global_opts")(ucm_opts);
}

// UCX 1.12's name for that call. In later versions this one has no argument.
extern "C" void ucm_library_init(const ucm_global_config_t* ucm_opts) {
  if (Original("ucm_set_global_opts") == nullptr) TurnOff(ucm_opts);
  Original("ucm_library_init")(ucm_opts);
}
