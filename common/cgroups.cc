#include "common/cgroups.h"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "common/failure.h"
#include "common/protocol.h"

namespace mtier {

namespace fs = std::filesystem;

std::string ReadText(const fs::path& path) {
  std::ifstream file(path);
  if (!file && (errno == EMFILE || errno == ENFILE)) FailErrno(errno, "check the free memory");
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

std::optional<uint64_t> NumberAfter(const std::string& text, std::string_view label) {
  const size_t at = text.find(label);
  if (at == std::string::npos) return std::nullopt;
  const char* start = text.c_str() + at + label.size();
  char* end = nullptr;
  const uint64_t number = std::strtoull(start, &end, 10);
  return end != start && number < kMaxBytes ? std::optional(number) : std::nullopt;
}

std::optional<uint64_t> Cgroup::Limit() const {
  const auto read = [this](const char* name) { return NumberAfter(ReadText(directory / name)); };
  if (!unified) return read("memory.limit_in_bytes");
  // Past memory.high a process is not killed, but all but stopped.
  const std::optional<uint64_t> most = read("memory.max");
  const std::optional<uint64_t> high = read("memory.high");
  return most && (!high || *most < *high) ? most : high;
}

std::vector<Cgroup> CgroupsOf(const std::string& process, const fs::path& root) {
  std::vector<Cgroup> cgroups;
  std::istringstream lines(ReadText(root / "proc" / process / "cgroup"));
  for (std::string line; std::getline(lines, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    const fs::path mount = root / (unified ? "sys/fs/cgroup" : "sys/fs/cgroup/memory");
    // In a container only the upper parts of the path may exist.
    fs::path group = fs::path(line.substr(line.find(':', line.find(':') + 1) + 1)).relative_path();
    for (; !group.empty(); group = group.parent_path()) cgroups.push_back({mount / group, unified});
    cgroups.push_back({mount, unified});
  }
  return cgroups;
}

}  // namespace mtier
