// The cgroups that limit a process's memory, in either version.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mtier {

/// Of a small file in /proc or /sys, or "" if it is not there. Throws Failure if this process is
/// out of descriptors, which must not read as having no limit.
std::string ReadText(const std::filesystem::path& path);

/// Empty for "max" and "unlimited" too, and for a number that is no real size.
std::optional<uint64_t> NumberAfter(const std::string& text, std::string_view label = "");

struct Cgroup {
  std::optional<uint64_t> Limit() const;

  std::filesystem::path directory;
  bool unified = false;
};

/// Its own and those above. `process` is a pid or "self", and `root` holds proc/ and sys/.
std::vector<Cgroup> CgroupsOf(const std::string& process, const std::filesystem::path& root = "/");

}  // namespace mtier
