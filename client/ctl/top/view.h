// A frame of top, as text or as JSON.
#pragma once

#include <string>
#include <vector>

#include "client/ctl/display.h"
#include "client/ctl/top/meter.h"

namespace mtier::ctl {

/// No more lines, and none wider, than `extent` has room for.
std::vector<std::string> Render(const Frame& frame, Extent extent);

/// One line.
void PrintJson(const Frame& frame);

}  // namespace mtier::ctl
