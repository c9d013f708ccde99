#include "client/kernels/nvrtc.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <memory>
#include <sstream>
#include <vector>

#include "common/failure.h"
#include "common/text.h"

namespace mtier::kernels {
namespace {

namespace fs = std::filesystem;

constexpr int kCompileError = 6;
constexpr char kDescriber[] = "&mtier::device::Describe<mtier::device::UsersKernel::kSignature>";

// An NVRTC that the program has loaded, as PyTorch does, is known to suit the driver.
std::string AlreadyLoaded() {
  std::string found;
  const auto visit = [](dl_phdr_info* object, size_t, void* result) {
    const std::string name = fs::path(object->dlpi_name).filename();
    if (!name.starts_with("libnvrtc") || name.find("builtins") != std::string::npos) return 0;
    *static_cast<std::string*>(result) = object->dlpi_name;
    return 1;
  };
  dl_iterate_phdr(visit, &found);
  return found;
}

void* OpenLibrary() {
  if (const std::string given = Environment("MTIER_NVRTC"); !given.empty()) {
    if (void* library = dlopen(given.c_str(), RTLD_NOW)) return library;
    Fail(Code::kUnsupported,
         "NVRTC cannot be loaded ({}). Set MTIER_NVRTC to libnvrtc, or unset it",
         Printable(dlerror()));
  }
  std::vector<fs::path> candidates = {AlreadyLoaded()};
  for (const fs::path toolkit : {std::string(), Environment("CUDA_HOME"), {"/usr/local/cuda"}}) {
    for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"}) {
      candidates.push_back(toolkit.empty() ? name : toolkit / "lib64" / name);
    }
  }
  for (const fs::path& path : candidates) {
    if (void* library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_NOW)) return library;
  }
  Fail(
      Code::kUnsupported,
      "NVRTC, which compiles mtier's kernels, is not installed. Install a CUDA build of PyTorch or "
      "the CUDA Toolkit, or set MTIER_NVRTC to libnvrtc");
}

// Converts to the type of function that it is assigned to.
struct Symbol {
  template <typename Function>
  operator Function*() const {
    if (void* address = dlsym(library, name)) return reinterpret_cast<Function*>(address);
    Fail(Code::kUnsupported, "the library taken for NVRTC lacks {}. Use that of CUDA 11.7 or later",
         name);
  }

  void* library;
  const char* name;
};

// From nvrtc.h, which a build need not have. Each returns 0 for success.
struct Nvrtc {
  Nvrtc() {
    Version(&version.first, &version.second);
    int count = 0;
    GetNumSupportedArchs(&count);
    architectures.resize(count);
    GetSupportedArchs(architectures.data());
    if (Dl_info found{}; dladdr(reinterpret_cast<void*>(Version), &found) != 0) {
      directory = fs::path(found.dli_fname).parent_path();
    }
  }
  Symbol Find(const char* name) const { return {library, name}; }

  void* library = OpenLibrary();
  int (*Version)(int* major, int* minor) = Find("nvrtcVersion");
  const char* (*GetErrorString)(int result) = Find("nvrtcGetErrorString");
  int (*GetNumSupportedArchs)(int* count) = Find("nvrtcGetNumSupportedArchs");
  int (*GetSupportedArchs)(int* architectures) = Find("nvrtcGetSupportedArchs");
  int (*CreateProgram)(void** program, const char* text, const char* name, int header_count,
                       const char* const*, const char* const*) = Find("nvrtcCreateProgram");
  int (*DestroyProgram)(void** program) = Find("nvrtcDestroyProgram");
  int (*AddNameExpression)(void* program, const char*) = Find("nvrtcAddNameExpression");
  int (*CompileProgram)(void* program, int, const char* const*) = Find("nvrtcCompileProgram");
  int (*GetLoweredName)(void* program, const char*, const char**) = Find("nvrtcGetLoweredName");
  int (*GetProgramLogSize)(void* program, size_t* size) = Find("nvrtcGetProgramLogSize");
  int (*GetProgramLog)(void* program, char* log) = Find("nvrtcGetProgramLog");
  int (*GetPTXSize)(void* program, size_t* size) = Find("nvrtcGetPTXSize");
  int (*GetPTX)(void* program, char* ptx) = Find("nvrtcGetPTX");
  int (*GetCUBINSize)(void* program, size_t* size) = Find("nvrtcGetCUBINSize");
  int (*GetCUBIN)(void* program, char* cubin) = Find("nvrtcGetCUBIN");

  std::pair<int, int> version;
  std::vector<int> architectures;
  fs::path directory;
};

// A failure is not remembered. Never destroyed, since other threads may compile during exit.
const Nvrtc& LoadedNvrtc() {
  static const Nvrtc* const nvrtc = new Nvrtc;
  return *nvrtc;
}

void Check(int result) {
  if (result != 0)
    Fail(Code::kInternal, "NVRTC has failed: {}", LoadedNvrtc().GetErrorString(result));
}

// A GPU that is newer than NVRTC gets PTX for the newest that it knows.
std::vector<std::string> Options(const Nvrtc& nvrtc, int architecture) {
  int nearest = 0;
  for (const int known : nvrtc.architectures) {
    if (known <= architecture) nearest = std::max(nearest, known);
  }
  if (nearest == 0) {
    Fail(Code::kUnsupported,
         "NVRTC {}.{} cannot compile for sm_{}. Set MTIER_NVRTC to an older one",
         nvrtc.version.first, nvrtc.version.second, architecture);
  }
  std::vector<std::string> options = {
      fmt::format("-arch={}_{}", nearest == architecture ? "sm" : "compute", nearest), "-std=c++17",
      "-default-device", "--ptxas-options=-v"};
  // Its own cache would start the driver, and leave out the log.
  if (nvrtc.version >= std::pair(12, 9)) options.emplace_back("-no-cache");
  return options;
}

std::string Fetch(void* program, int (*get_size)(void*, size_t*), int (*get)(void*, char*)) {
  size_t size = 0;
  Check(get_size(program, &size));
  std::string bytes(size, '\0');
  if (size > 0) Check(get(program, bytes.data()));
  return bytes;
}

// The name is _ZN5mtier6device8DescribeILm1234EEEvv, for a signature of 1234.
uint64_t SignatureOf(void* program) {
  const char* lowered = nullptr;
  Check(LoadedNvrtc().GetLoweredName(program, kDescriber, &lowered));
  const std::string_view name = lowered;
  const size_t start = name.find("ILm");
  uint64_t signature = 0;
  if (start == std::string_view::npos ||
      std::from_chars(lowered + start + 3, name.end(), signature).ec != std::errc()) {
    Fail(Code::kInternal, "NVRTC gave the kernel an unexpected name, {}", Quote(name));
  }
  return signature;
}

}  // namespace

std::string CompilerSettings(int architecture) {
  const Nvrtc& nvrtc = LoadedNvrtc();
  return fmt::format("NVRTC {}.{} {}", nvrtc.version.first, nvrtc.version.second,
                     fmt::join(Options(nvrtc, architecture), " "));
}

Image Compile(const Program& program, int architecture) {
  const Nvrtc& nvrtc = LoadedNvrtc();
  std::vector<std::string> options = Options(nvrtc, architecture);
  // CUDA's headers, where a toolkit or the wheels put them.
  options.push_back("-I" + (nvrtc.directory / "../include").native());
  options.push_back("-I" + (nvrtc.directory / "../../cuda_runtime/include").native());
  std::vector<const char*> pointers(options.size());
  std::ranges::transform(options, pointers.begin(), &std::string::c_str);
  // NVRTC opens this by its bare name, which a wheel does not put on the loader's path.
  const std::string builtins =
      fmt::format("libnvrtc-builtins.so.{}.{}", nvrtc.version.first, nvrtc.version.second);
  dlopen((nvrtc.directory / builtins).c_str(), RTLD_NOW);

  void* handle = nullptr;
  Check(nvrtc.CreateProgram(&handle, program.text.c_str(), "mtier", 0, nullptr, nullptr));
  const std::unique_ptr<void*, int (*)(void**)> owner(&handle, nvrtc.DestroyProgram);
  if (program.elementwise) Check(nvrtc.AddNameExpression(handle, kDescriber));
  const int result =
      nvrtc.CompileProgram(handle, static_cast<int>(pointers.size()), pointers.data());

  Image compiled = {.log = Fetch(handle, nvrtc.GetProgramLogSize, nvrtc.GetProgramLog)};
  std::erase(compiled.log, '\0');
  if (result != 0) {
    std::string log;  // it quotes the user's text
    std::istringstream lines{std::string(Trim(compiled.log))};
    for (std::string line; std::getline(lines, line);) log += '\n' + Printable(line);
    Fail(result == kCompileError ? Code::kInvalidArgument : Code::kUnsupported,
         "the kernel does not compile ({}). NVRTC says:{}", nvrtc.GetErrorString(result), log);
  }
  compiled.ptx = Fetch(handle, nvrtc.GetPTXSize, nvrtc.GetPTX);
  compiled.bytes = Fetch(handle, nvrtc.GetCUBINSize, nvrtc.GetCUBIN);
  if (compiled.bytes.empty()) compiled.bytes = compiled.ptx;
  if (program.elementwise) compiled.signature = SignatureOf(handle);
  return compiled;
}

}  // namespace mtier::kernels
