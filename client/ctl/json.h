#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace mtier::ctl {

using Json = nlohmann::ordered_json;

/// ASCII only, so that no control or direction mark reaches a terminal as itself.
inline void Print(const Json& json) {
  fmt::print("{}\n", json.dump(2, ' ', true, Json::error_handler_t::replace));
}

}  // namespace mtier::ctl
