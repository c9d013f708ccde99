#pragma once

#include "client/ctl/top/meter.h"

namespace mtier::ctl {

/// Fills the terminal with a frame each `interval`, until q or Ctrl-C.
void ShowLive(Meter meter, Clock::duration interval);

}  // namespace mtier::ctl
