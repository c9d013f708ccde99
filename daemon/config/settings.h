// The configuration as it was written: keys and typed values. Each remembers where it came from, so
// that every later error can point at a file and line, or at a flag.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/failure.h"
#include "common/fd.h"

namespace mtier::daemon {

/// The one key whose value is a list.
inline constexpr std::string_view kListKey = "allow_groups";

/// Every reader throws as Reject does if the value is wrong, or of the wrong type.
struct Setting {
  using List = std::vector<std::string>;
  /// A flag or a SPEC gives only text. std::monostate is a TOML value that no key takes.
  using Value = std::variant<std::monostate, std::string, int64_t, double, bool, List>;

  /// Throws "<origin>: <key>: <problem>".
  [[noreturn]] void Reject(std::string_view problem) const;

  /// Text, or a number: banks, groups and GPUs may be given as either.
  std::string Text() const;
  /// `whole` is what a percentage is of. Without it, a percentage is an error.
  uint64_t Size(std::optional<uint64_t> whole) const;
  uint32_t Number() const;
  bool Boolean() const;
  /// A list, or text with colons or commas between its items.
  List Items() const;
  /// The index of the value among `choices`, in any letter case.
  size_t Choice(std::initializer_list<std::string_view> choices) const;

  /// Returns `parse(Text())`, and rejects the setting with any Failure from that.
  auto Parse(const auto& parse) const {
    const std::string text = Text();
    try {
      return parse(text);
    } catch (const Failure& failure) {
      Reject(failure.what());
    }
  }

  std::string key;
  Value value;
  std::string origin;  // "/etc/mtier/mtierd.toml:12", or "--bank ..."
  bool octal = false;  // an integer that was written as 0o660
};

/// One TOML table, or one SPEC.
class Table {
 public:
  explicit Table(std::string origin = "") : origin_(std::move(origin)) {}

  /// Refuses a key that is already there, however it was spelled.
  void Add(Setting setting);
  /// Adds it, in place of any with its key.
  void Replace(Setting setting);
  /// Refuses any other key, suggesting the nearest. `what` names the table.
  void AllowOnly(const std::vector<std::string_view>& keys, std::string_view what) const;

  const std::vector<Setting>& settings() const { return settings_; }
  std::optional<Setting> Find(std::string_view key) const;
  /// The setting, or `fallback` as if it stood at the top of the table.
  Setting Get(std::string_view key, std::string_view fallback) const;
  /// Throws "is missing. <remedy>" if the setting is absent or empty.
  Setting Require(std::string_view key, std::string_view remedy) const;

 private:
  std::string origin_;
  std::vector<Setting> settings_;
};

/// Lower case, with '-' and ' ' read as '_'.
std::string CanonicalKey(std::string_view key);

/// Empty unless all of `text` is the number.
std::optional<uint32_t> ParseNumber(std::string_view text, int base = 10);

/// Splits at each character of `separators`.
std::vector<std::string> Split(std::string_view text, std::string_view separators);

/// Reads "name=ram,kind=host,size=4GiB". `flag` is the option that it was given to.
Table ParseSpec(std::string_view spec, std::string_view flag);

/// Reads to the end of the file, or until it has more than `limit` bytes. On failure it returns
/// nothing, with errno set.
std::optional<std::string> ReadUpTo(const Fd& file, size_t limit);

}  // namespace mtier::daemon
