#include "common/sizes.h"

#include <array>
#include <charconv>
#include <cmath>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/text.h"

namespace mtier {
namespace {

constexpr size_t kMaxSizeText = 64;

std::optional<double> UnitBytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t index = std::string_view("kmgtp").find(unit[0]);
  if (index == std::string_view::npos) return std::nullopt;
  const auto power = static_cast<double>(index + 1);
  unit.remove_prefix(1);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024.0, power);
  if (unit == "b") return std::pow(1000.0, power);
  return std::nullopt;
}

[[noreturn]] void FailSize(std::string_view text, bool percent_allowed) {
  Fail(Code::kInvalidArgument, "{} is not a size. Write bytes, or a form like 512MiB, 1.5G{}",
       Quote(text), percent_allowed ? ", 4GB or 25%" : " or 4GB");
}

}  // namespace

uint64_t ParseSize(std::string_view text, std::optional<uint64_t> whole) {
  if (text.size() > kMaxSizeText) {
    Fail(Code::kInvalidArgument, "{} is not a size, which has at most {} bytes", Quote(text),
         kMaxSizeText);
  }
  const std::string_view trimmed = Trim(text);
  const std::string_view digits = trimmed.substr(0, trimmed.find_first_not_of("0123456789."));
  double number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  if (error != std::errc() || end != digits.end()) FailSize(text, whole.has_value());

  const std::string unit = Lower(Trim(trimmed.substr(digits.size())));
  if (unit == "%" && whole) {
    if (number > 100) Fail(Code::kInvalidArgument, "{} is more than 100%", Quote(text));
    return static_cast<uint64_t>(static_cast<double>(*whole) * number / 100);
  }
  const std::optional<double> scale = UnitBytes(unit);
  // "1.5" has most likely lost its unit.
  if (!scale || (*scale == 1 && number != std::floor(number))) FailSize(text, whole.has_value());
  const double bytes = std::round(number * *scale);
  if (bytes > static_cast<double>(kMaxBytes)) {
    Fail(Code::kInvalidArgument, "{} is more than the limit of {}", Quote(text),
         FormatSize(kMaxBytes));
  }
  return static_cast<uint64_t>(bytes);
}

std::string FormatSize(uint64_t bytes) {
  if (bytes < kKiB) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1023.95; ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits.at(unit));
}

}  // namespace mtier
