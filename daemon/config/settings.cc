#include "daemon/config/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <numeric>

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

std::string Setting::Text() const {
  if (const auto* text = std::get_if<std::string>(&value)) return *text;
  if (const auto* integer = std::get_if<int64_t>(&value)) return std::to_string(*integer);
  if (const auto* real = std::get_if<double>(&value)) return fmt::to_string(*real);
  Reject("takes text in quotes or a number, and not true, false, a list, a table or a date");
}

uint64_t Setting::Size(std::optional<uint64_t> whole) const {
  return Parse([whole](std::string_view text) { return ParseSize(text, whole); });
}

uint32_t Setting::Number() const {
  const std::optional<uint32_t> number = ParseNumber(Text());
  if (!number) Reject(fmt::format("{} is not a whole number from 0 up", Quote(Text())));
  return *number;
}

bool Setting::Boolean() const {
  const auto* boolean = std::get_if<bool>(&value);
  return boolean != nullptr ? *boolean : Choice({"true", "false"}) == 0;
}

Setting::List Setting::Items() const {
  const auto* list = std::get_if<List>(&value);
  return list != nullptr ? *list : Split(Text(), ":,");
}

size_t Setting::Choice(std::initializer_list<std::string_view> choices) const {
  if (std::holds_alternative<bool>(value)) {
    Reject(fmt::format("takes a word in quotes. Use one of: {}", fmt::join(choices, ", ")));
  }
  const std::string word = Lower(Text());
  const auto* found = std::ranges::find(choices, word);
  if (found == choices.end()) {
    Reject(fmt::format("{} is not known. {}", Quote(Text()), Suggest(word, choices)));
  }
  return static_cast<size_t>(found - choices.begin());
}

void Table::Add(Setting setting) {
  const std::string written = std::exchange(setting.key, CanonicalKey(setting.key));
  if (auto* text = std::get_if<std::string>(&setting.value)) *text = std::string(Trim(*text));
  if (Find(setting.key)) {
    Fail(Code::kInvalidArgument, "{}: {} is given twice. Keep one", setting.origin, Quote(written));
  }
  if (settings_.size() == kMaxKeysInTable) {
    Fail(Code::kInvalidArgument, "{}: more than {} keys", setting.origin, kMaxKeysInTable);
  }
  settings_.push_back(std::move(setting));
}

void Table::Replace(Setting setting) {
  std::erase_if(settings_, [&](const Setting& old) { return old.key == setting.key; });
  Add(std::move(setting));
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

Setting Table::Require(std::string_view key, std::string_view remedy) const {
  Setting setting = Get(key, "");
  if (setting.Text().empty()) setting.Reject(fmt::format("is missing. {}", remedy));
  return setting;
}

std::string CanonicalKey(std::string_view key) {
  std::string canonical = Lower(Trim(key));
  std::replace(canonical.begin(), canonical.end(), '-', '_');
  std::replace(canonical.begin(), canonical.end(), ' ', '_');
  return canonical;
}

std::optional<uint32_t> ParseNumber(std::string_view text, int base) {
  uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::vector<std::string> Split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    parts.emplace_back(text.substr(0, text.find_first_of(separators)));
    text.remove_prefix(std::min(parts.back().size() + 1, text.size()));
  }
  return parts;
}

Table ParseSpec(std::string_view spec, std::string_view flag) {
  const std::string origin = fmt::format("{} {}", flag, Quote(spec));
  std::vector<std::pair<std::string, std::string>> pairs;
  for (const std::string& item : Split(spec, ",")) {
    if (const size_t equals = item.find('='); equals != std::string::npos) {
      pairs.emplace_back(item.substr(0, equals), item.substr(equals + 1));
    } else if (!pairs.empty() && CanonicalKey(pairs.back().first) == kListKey) {
      pairs.back().second += "," + item;  // a list runs on to the next key
    } else if (!Trim(item).empty()) {
      Fail(Code::kInvalidArgument, "{}: {} is not key=value. Write, for example, {}", origin,
           Quote(item),
           flag == "--agent" ? "listen=192.0.2.1,token_file=/etc/mtier/token"
                             : "name=ram,kind=host,size=4GiB");
    }
  }
  Table table(origin);
  for (const auto& [key, text] : pairs) table.Add({key, text, origin});
  return table;
}

std::optional<std::string> ReadUpTo(const Fd& file, size_t limit) {
  std::string bytes(limit + 1, '\0');
  size_t size = 0;
  for (ssize_t got = 1; got > 0 && size <= limit; size += got) {
    got = TEMP_FAILURE_RETRY(read(file.get(), bytes.data() + size, bytes.size() - size));
    if (got < 0) return std::nullopt;
  }
  bytes.resize(size);
  return bytes;
}

}  // namespace mtier::daemon
