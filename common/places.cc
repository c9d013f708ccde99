#include "common/places.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>

#include "common/protocol.h"
#include "common/text.h"

namespace mtier {

namespace fs = std::filesystem;

std::optional<fs::path> FindOwnLibrary(const char* file) {
  static const char landmark = 0;
  Dl_info symbol{};
  link_map* self = nullptr;
  if (dladdr1(&landmark, &symbol, reinterpret_cast<void**>(&self), RTLD_DL_LINKMAP) == 0) {
    return std::nullopt;
  }
  fs::path binary = "/proc/self/exe";
  std::error_code error;
  // A library's name may be relative to a working directory that has since changed.
  std::array<char, PATH_MAX> origin{};
  if (self->l_name[0] == '\0') {
    binary = fs::read_symlink(binary, error);
  } else if (dlinfo(self, RTLD_DI_ORIGIN, origin.data()) == 0) {
    binary = fs::weakly_canonical(origin.data() / fs::path(self->l_name).filename(), error);
  }
  if (error) return std::nullopt;
  for (const char* directory : {".", MTIER_BIN_TO_LIB, "../lib"}) {
    fs::path path = (binary.parent_path() / directory / file).lexically_normal();
    if (fs::exists(path, error)) return path;
  }
  return std::nullopt;
}

fs::path UserCacheDirectory() {
  if (const fs::path cache = Environment("XDG_CACHE_HOME"); cache.is_absolute()) {
    return cache / "mtier";
  }
  const fs::path home = Environment("HOME");
  return home.is_absolute() ? home / ".cache/mtier" : "";
}

std::vector<std::string> SocketPaths(std::string named) {
  if (named.empty()) named = Environment("MTIER_SOCKET");
  // The program may change its directory before the next connection is made.
  if (!named.empty()) return {std::filesystem::absolute(named)};
  const std::string runtime = Environment("XDG_RUNTIME_DIR");
  // A job, or a shell under su, can inherit another user's.
  const bool foreign = access(runtime.c_str(), X_OK) != 0 && errno == EACCES;
  if (runtime.empty() || foreign) return {kSystemSocket};
  return {runtime + kUserSocketSuffix, kSystemSocket};
}

}  // namespace mtier
