// Configuration as it was written, before it is understood: keys and values that remember where
// they came from, so that every later complaint can point at a file and line, or at a flag.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mtier::daemon {

/// The one key whose value is a list. Colons or commas separate its items.
inline constexpr std::string_view kListKey = "allow_groups";

struct Setting {
  std::string key;
  std::string value;
  std::string origin;  // "/etc/mtier/mtierd.toml:12", or "--bank ..."

  /// Throws "<origin>: <key>: <problem>".
  [[noreturn]] void Reject(std::string_view problem) const;

  /// `whole` is what a percentage is of.
  uint64_t Size(uint64_t whole) const;
  uint32_t Number() const;
  /// The index of the value among `choices`, in any letter case.
  size_t Choice(std::initializer_list<std::string_view> choices) const;
};

/// One TOML table, or one SPEC.
class Table {
 public:
  explicit Table(std::string origin = "") : origin_(std::move(origin)) {}

  /// Refuses a key that is already there, however it was spelled.
  void Add(std::string_view key, std::string_view value, std::string origin);
  /// Refuses any other key, suggesting the nearest. `what` names the table.
  void AllowOnly(const std::vector<std::string_view>& keys, std::string_view what) const;

  const std::vector<Setting>& settings() const { return settings_; }
  std::optional<Setting> Find(std::string_view key) const;
  /// The setting, or `fallback` as if it stood at the top of the table.
  Setting Get(std::string_view key, std::string_view fallback) const;

 private:
  std::string origin_;
  std::vector<Setting> settings_;
};

/// Lower case, with '-' and ' ' read as '_'.
std::string CanonicalKey(std::string_view key);

/// Reads "name=ram,kind=host,size=4GiB". `flag` is the option that it was given to.
Table ParseSpec(std::string_view spec, std::string_view flag);

}  // namespace mtier::daemon
