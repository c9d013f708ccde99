// mtierctl doctor: checks the daemon, if there is one, and the machine. It changes nothing.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "client/ctl/doctor/checks.h"
#include "client/ctl/formatting.h"
#include "client/ctl/verbs.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr size_t kIndent = std::string_view("warning  ").size();

// By Level.
constexpr const char* kLevelNames[] = {"ok", "note", "warning", "failed"};
constexpr Style kLevelStyles[] = {Style::kGreen, Style::kCyan, Style::kYellow, Style::kRed};

Json FindingsJson(const Findings& findings) {
  Json list = Json::array();
  for (const Finding& finding : findings) {
    list.push_back({{"check", finding.check},
                    {"status", kLevelNames[static_cast<int>(finding.level)]},
                    {"message", finding.message},
                    {"remedy", finding.remedy.empty() ? Json() : Json(finding.remedy)},
                    {"lines", finding.lines}});
  }
  return list;
}

void PrintText(const Finding& finding) {
  const size_t width = std::max(SizeOfTerminal(STDOUT_FILENO).columns, kIndent) - kIndent;
  const auto level = static_cast<int>(finding.level);
  const std::string indent(kIndent, ' ');
  std::string margin =
      Paint(kLevelStyles[level], kLevelNames[level]) + indent.substr(Width(kLevelNames[level]));
  for (const std::string& text : {finding.check + ": " + finding.message, finding.remedy}) {
    for (const std::string& line : Wrap(Printable(text), width)) {
      fmt::print("{}{}\n", std::exchange(margin, indent), line);
    }
  }
  for (const std::string& line : finding.lines) {
    fmt::print("{}  {}\n", indent, Paint(Style::kBold, Printable(line)));
  }
}

}  // namespace

int Doctor(const Arguments& args) {
  Findings findings;
  const DaemonState daemon = CheckDaemon(args.socket, findings);
  CheckBanks(daemon, findings);
  CheckMachine(daemon, findings);
  CheckGpus(daemon, findings);

  const auto failures = std::ranges::count(findings, Level::kFailure, &Finding::level);
  const auto warnings = std::ranges::count(findings, Level::kWarning, &Finding::level);
  if (args.json) {
    PrintJson(FindingsJson(findings));
  } else {
    for (const Finding& finding : findings) PrintText(finding);
    fmt::print("\n{}, {}.\n", Count(failures, "failure"), Count(warnings, "warning"));
  }
  if (daemon.absent) return kNoDaemon;
  return failures > 0 ? kFailed : 0;
}

}  // namespace mtier::ctl
