// simulation [STEPS [SEED]]: drives real arenas and the real service through random histories, on
// one thread and in simulated time, and checks the invariants after every step. A seed replays.
#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <array>
#include <string>

#include "tests/simulation/process.h"
#include "tests/simulation/world.h"

namespace mtier::simulation {
namespace {

constexpr uint64_t kStepsInHistory = 5000;
constexpr UserId kUsers = 2;
// Each kind that is counted: a long run that lacks one has not tried what it claims to.
constexpr size_t kKindsOfEvent = 16;

void Disturb(Node& node, std::unique_ptr<Process>& process) {
  const uint64_t dice = world.Below(100);
  if (dice < 4) {
    ++world.events["deaths"];
    process = std::make_unique<Process>(node, world.Below(kUsers));
  } else if (dice < 20) {
    process->stopped = dice < 7;
  } else if (!node.running()) {
    node.Start();
  } else if (dice < 22) {
    node.Kill();
  } else if (dice < 25) {
    node.Resize();
  } else if (dice < 27) {
    node.StopAwaiting();
  } else if (dice < 32) {
    node.Unpublish(world.Below(kUsers), std::to_string(world.Below(3)));
  }
}

void RunHistory(uint64_t seed, uint64_t steps) {
  world.seed = seed;
  world.random.seed(seed);
  world.now = {};
  Node node;
  std::array<std::unique_ptr<Process>, 4> processes;
  for (auto& process : processes) process = std::make_unique<Process>(node, world.Below(kUsers));
  for (world.step = 0; world.step < steps; ++world.step) {
    world.looks_at_the_clock = 0;
    world.SleepUntil(world.now + std::chrono::microseconds(world.Below(20'000)));
    if (node.running()) node.RunBackground();
    auto& process = processes.at(world.Below(processes.size()));
    world.OneIn(6) ? Disturb(node, process) : process->Step();
    if (node.running()) node.Check();
    for (const auto& each : processes) each->Check();
  }
  processes = {};
  if (!node.running()) node.Start();
  node.Drain();
}

void Simulate(uint64_t steps, uint64_t seed) {
  for (uint64_t done = 0; done < steps; done += kStepsInHistory) {
    RunHistory(seed++, std::min(kStepsInHistory, steps - done));
  }
  fmt::print("{} steps, and every invariant held:\n", steps);
  for (const auto& [event, count] : world.events) fmt::print("{:>10} {}\n", count, event);
  Require(steps <= kStepsInHistory || world.events.size() == kKindsOfEvent, "all is tried");
}

}  // namespace
}  // namespace mtier::simulation

int main(int argc, char** argv) {
  spdlog::set_level(spdlog::level::off);
  try {
    mtier::simulation::Simulate(argc > 1 ? std::stoull(argv[1]) : 100'000,
                                argc > 2 ? std::stoull(argv[2]) : 0);
  } catch (const std::exception& error) {
    mtier::simulation::Violated(error.what());
  }
}
