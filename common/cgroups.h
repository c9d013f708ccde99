// The cgroups that limit a process's memory, in either version.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mtier {

/// The text of a small file in /proc or /sys, or "" if there is none. Throws Failure when out
/// of descriptors, which must not read as having no limit.
std::string ReadText(const std::filesystem::path& path);

/// The number after `label`. Empty if there is none, as in "max", or it is too large for a size.
std::optional<uint64_t> NumberAfter(const std::string& text, std::string_view label = "");

struct Cgroup {
  std::optional<uint64_t> Limit() const;

  std::filesystem::path directory;
  bool unified = false;
};

/// A process's cgroup and its ancestors. `process` is a pid or "self"; `root` holds proc/ and sys/.
std::vector<Cgroup> CgroupsOf(const std::string& process, const std::filesystem::path& root = "/");

}  // namespace mtier
