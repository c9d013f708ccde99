#include "daemon/config/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <numeric>

#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxKeysInTable = 256;
constexpr size_t kMaxTypos = 2;

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t substitution = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({substitution, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

std::string Suggest(std::string_view word, const std::vector<std::string_view>& known) {
  const auto nearest = std::min_element(known.begin(), known.end(), [word](auto a, auto b) {
    return EditDistance(word, a) < EditDistance(word, b);
  });
  if (EditDistance(word, *nearest) <= kMaxTypos) {
    return fmt::format("Did you mean \"{}\"?", *nearest);
  }
  return fmt::format("Use one of: {}", fmt::join(known, ", "));
}

}  // namespace

void Setting::Reject(std::string_view problem) const {
  Fail(Code::kInvalidArgument, "{}: {}: {}", origin, key, problem);
}

uint64_t Setting::Size(uint64_t whole) const {
  try {
    return ParseSize(value, whole);
  } catch (const Failure& failure) {
    Reject(failure.what());
  }
}

uint32_t Setting::Number() const {
  uint32_t number = 0;
  const char* end = value.data() + value.size();
  const auto [stop, error] = std::from_chars(value.data(), end, number);
  if (error != std::errc() || stop != end) {
    Reject(fmt::format("{} is not a whole number from 0 up", Quote(value)));
  }
  return number;
}

size_t Setting::Choice(std::initializer_list<std::string_view> choices) const {
  const std::string word = Lower(value);
  const auto* found = std::find(choices.begin(), choices.end(), word);
  if (found == choices.end()) {
    Reject(fmt::format("{} is not known. {}", Quote(value), Suggest(word, choices)));
  }
  return static_cast<size_t>(found - choices.begin());
}

void Table::Add(std::string_view key, std::string_view value, std::string origin) {
  Setting setting{CanonicalKey(key), std::string(Trim(value)), std::move(origin)};
  if (Find(setting.key)) {
    Fail(Code::kInvalidArgument, "{}: {} is given twice. Keep one", setting.origin, Quote(key));
  }
  if (settings_.size() == kMaxKeysInTable) {
    Fail(Code::kInvalidArgument, "{}: more than {} keys", setting.origin, kMaxKeysInTable);
  }
  settings_.push_back(std::move(setting));
}

void Table::AllowOnly(const std::vector<std::string_view>& keys, std::string_view what) const {
  for (const Setting& setting : settings_) {
    if (std::find(keys.begin(), keys.end(), setting.key) == keys.end()) {
      Fail(Code::kInvalidArgument, "{}: {} is not a key of {}. {}", setting.origin,
           Quote(setting.key), what, Suggest(setting.key, keys));
    }
  }
}

std::optional<Setting> Table::Find(std::string_view key) const {
  for (const Setting& setting : settings_) {
    if (setting.key == key) return setting;
  }
  return std::nullopt;
}

Setting Table::Get(std::string_view key, std::string_view fallback) const {
  return Find(key).value_or(Setting{std::string(key), std::string(fallback), origin_});
}

std::string CanonicalKey(std::string_view key) {
  std::string canonical = Lower(Trim(key));
  std::replace(canonical.begin(), canonical.end(), '-', '_');
  std::replace(canonical.begin(), canonical.end(), ' ', '_');
  return canonical;
}

Table ParseSpec(std::string_view spec, std::string_view flag) {
  const std::string origin = fmt::format("{} {}", flag, Quote(spec));
  Table table(origin);
  const auto next = [&spec] { return spec.substr(0, spec.find(',')); };
  const auto skip = [&] { spec.remove_prefix(std::min(next().size() + 1, spec.size())); };
  while (!spec.empty()) {
    const std::string_view item = next();
    skip();
    if (Trim(item).empty()) continue;
    const size_t equals = item.find('=');
    if (equals == std::string_view::npos) {
      Fail(Code::kInvalidArgument, "{}: {} is not key=value. Write, for example, {}", origin,
           Quote(item),
           flag == "--agent" ? "listen=192.0.2.1,token_file=/etc/mtier/token"
                             : "name=ram,kind=host,size=4GiB");
    }
    const std::string_view key = item.substr(0, equals);
    std::string value(item.substr(equals + 1));
    // A list runs on to the next key.
    if (CanonicalKey(key) == kListKey) {
      for (; !spec.empty() && next().find('=') == std::string_view::npos; skip()) {
        value.append(",").append(next());
      }
    }
    table.Add(key, value, origin);
  }
  return table;
}

}  // namespace mtier::daemon
