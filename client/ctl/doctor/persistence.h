#pragma once

#include <optional>
#include <string>

namespace mtier::ctl {

/// Whether the GPU at this PCI address is in persistence mode. Empty if NVML, the library behind
/// nvidia-smi, is missing or does not know.
std::optional<bool> IsPersistent(const std::string& pci_bus_id);

}  // namespace mtier::ctl
