#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace mtier::ctl {

using Json = nlohmann::ordered_json;

inline constexpr int kOneLine = -1;

/// ASCII only, so that no control or direction mark reaches a terminal as itself.
inline void Print(const Json& json, int indent = 2) {
  fmt::print("{}\n", json.dump(indent, ' ', true, Json::error_handler_t::replace));
}

}  // namespace mtier::ctl
