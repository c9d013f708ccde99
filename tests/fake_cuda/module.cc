// Modules and launches. The fake cannot run a cubin, but mtier's images are followed by the text
// that they were compiled from. It compiles that very text for the host, and runs it there.
//
// A kernel takes one struct. Each word of it that is an address the GPU knows becomes the address
// of the bytes behind it, so a kernel must not do arithmetic on more than the low bits of one.
#include <cuda.h>
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

#include "tests/fake_cuda/driver.h"
#include "tests/fake_cuda/grid.h"
#include "tests/fake_cuda/kernel.h"

using namespace fake_cuda;

namespace fs = std::filesystem;

namespace {

constexpr std::string_view kMarker = "// mtier kernel ";
constexpr unsigned kMostThreads = 1024;

constexpr std::string_view kBefore =
#include "warp.inc"
// This needs that.
#include "host_cuda.inc"
    ;

constexpr std::string_view kAfter =
#include "accesses.inc"
    R"(
extern "C" [[gnu::visibility("default")]] void fake_accesses(const void* arguments,
                                                             fake_cuda::Declare declare, void* list) {
  fake_cuda::Accesses(arguments, declare, list);
}
extern "C" [[gnu::visibility("default")]] const size_t fake_argument_bytes =
    fake_cuda::BytesOf(mtier_kernel);
extern "C" [[gnu::visibility("default")]] void fake_run(const void* arguments,
                                                        fake_cuda::Warp* warp) {
  fake_cuda::RunWarp(mtier_kernel, arguments, warp);
})";

using Declare = void (*)(void* list, const void* address, size_t bytes, bool write);
using AccessFunction = void (*)(const void* arguments, Declare declare, void* list);

struct Function {
  std::vector<FakeCudaAccess> Accesses(const void* arguments) const {
    std::vector<FakeCudaAccess> all;
    const Declare declare = [](void* list, const void* address, size_t bytes, bool write) {
      static_cast<decltype(all)*>(list)->push_back(
          {reinterpret_cast<CUdeviceptr>(address), bytes, write});
    };
    accesses(arguments, declare, &all);
    return all;
  }

  const Context* context;
  WarpFunction run;
  AccessFunction accesses;
  size_t argument_bytes;
};

std::string KindOf(std::string_view text) {
  const auto has = [&](const char* words) { return text.find(words) != std::string_view::npos; };
  if (has("using UsersKernel")) return "\n#define FAKE_CUDA_ELEMENTWISE\n";
  return has("ScaledArguments arguments") ? "\n#define FAKE_CUDA_SCALED\n" : "\n";
}

fs::path CacheDirectory() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  return (cache != nullptr ? fs::path(cache) : fs::path(home != nullptr ? home : ".") / ".cache") /
         "mtier/fake-kernels";
}

bool Compile(const std::string& text, const fs::path& library) {
  const std::string draft = library.native() + "." + std::to_string(getpid());
  const std::string source = draft + ".cc";
  fs::create_directories(library.parent_path());
  std::ofstream(source) << text;
  const char* arguments[] = {"c++",
                             "-std=c++17",
                             "-O1",
                             "-w",
                             "-shared",
                             "-fPIC",
                             "-fvisibility=hidden",
                             "-fno-strict-aliasing",
                             "-ffp-contract=off",
                             "-fsanitize=alignment",
                             "-fsanitize-undefined-trap-on-error",
                             source.c_str(),
                             "-o",
                             draft.c_str(),
                             nullptr};
  pid_t compiler = 0;
  int status = -1;
  if (posix_spawnp(&compiler, "c++", nullptr, nullptr, const_cast<char**>(arguments), environ) ==
      0) {
    while (waitpid(compiler, &status, 0) < 0 && errno == EINTR) continue;
  }
  fs::remove(source);
  return status == 0 && rename(draft.c_str(), library.c_str()) == 0;
}

// A sanitizer maps so much that two small numbers side by side may look like an address.
#ifdef MTIER_SANITIZED
constexpr bool kCanTellPointers = false;
#else
constexpr bool kCanTellPointers = true;
#endif

// Returns the regions that they point into; nothing if the GPU would fault.
std::optional<std::vector<RegionPtr>> Translate(std::vector<uint64_t>& words,
                                                const Context& context) {
  std::vector<RegionPtr> regions;
  for (uint64_t& word : words) {
    const RegionPtr region = FindRegion(word);
    const bool reachable = region && !region->alias && Permits(*region, context, false);
    if (reachable) {
      word = reinterpret_cast<uintptr_t>(region->bytes + (word - region->base));
      regions.push_back(region);
    } else if (kCanTellPointers && word > UINT32_MAX && HostRangeIsMapped(word, 1)) {
      Violation("cuLaunchKernel: the GPU cannot reach " + Hex(word));
      return std::nullopt;
    }
  }
  return regions;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return Call("cuModuleLoadData", Needs::kNoCapture, [&](Driver&) {
    const char* start = static_cast<const char*>(image);
    while (std::strncmp(start, kMarker.data(), kMarker.size()) != 0) ++start;
    const std::string text = std::string(kBefore) + start + KindOf(start) + std::string(kAfter);
    const fs::path path = CacheDirectory() / Hex(std::hash<std::string>()(text));
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (library == nullptr && Compile(text, path)) library = dlopen(path.c_str(), RTLD_NOW);
    if (library == nullptr) return CUDA_ERROR_INVALID_SOURCE;
    static auto* const functions = new std::deque<Function>;
    *module = reinterpret_cast<CUmodule>(&functions->emplace_back(
        Function{CurrentContext(), reinterpret_cast<WarpFunction>(dlsym(library, "fake_run")),
                 reinterpret_cast<AccessFunction>(dlsym(library, "fake_accesses")),
                 *static_cast<size_t*>(dlsym(library, "fake_argument_bytes"))}));
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return Call("cuModuleGetFunction", Needs::kContext, [&](Driver&) {
    if (std::string_view(name) != "mtier_kernel") return CUDA_ERROR_NOT_FOUND;
    *function = reinterpret_cast<CUfunction>(module);
    return CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream_handle, void** parameters, void** extra) {
  return Call("cuLaunchKernel", Needs::kContext, [&](Driver& driver) {
    if (blocks == 0 || threads == 0 || threads > kMostThreads || parameters == nullptr) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if ((blocks_y | blocks_z | threads_y | threads_z) != 1 || threads % 32 != 0 || shared != 0 ||
        extra != nullptr) {
      return CUDA_ERROR_NOT_SUPPORTED;
    }
    StreamPtr stream;
    if (const CUresult error = UseStream(stream_handle, stream)) return error;
    const Function& function = *reinterpret_cast<Function*>(handle);
    if (function.context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
    driver.last_launch = {blocks, threads};
    if (stream->Capturing()) return CUDA_SUCCESS;
    std::vector<uint64_t> words(RoundUp(function.argument_bytes, 8) / 8);
    std::memcpy(words.data(), *parameters, function.argument_bytes);
    const std::vector<FakeCudaAccess> accesses = function.Accesses(words.data());
    const bool skipped = driver.config.shapes_only && !accesses.empty();
    const auto regions = Translate(words, *stream->context);
    if (!regions) {
      Enqueue(*stream, Fault);
      return CUDA_SUCCESS;
    }
    for (const RegionPtr& region : *regions) ++region->queued;
    EnqueueKernel(*stream, "a kernel of mtier's", accesses, 0, [=, run = function.run] {
      for (const RegionPtr& region : *regions) {
        --region->queued;
        if (region->removed) Fault();
      }
      if (State().fault != CUDA_SUCCESS || skipped) return;
      RunGrid(run, words.data(), blocks, threads, *regions);
    });
    return CUDA_SUCCESS;
  });
}
