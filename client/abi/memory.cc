// The C ABI: this client's figures and limits.
#include "client/abi/edge.h"
#include "client/segments/gpu.h"
#include "common/gpu_uuid.h"

using namespace mtier;
using namespace mtier::client;

static_assert(MTIER_NO_LIMIT == kMaxBytes);

namespace {

Arena::Scope ScopeOf(const char* bank) {
  return bank == nullptr ? Arena::Scope() : Arena::Scope(BankText(bank));
}

Arena::Limit LimitOf(mtier_limit limit) {
  if (limit == MTIER_MEMORY_LIMIT) return Arena::Limit::kMemory;
  if (limit == MTIER_CACHE_LIMIT) return Arena::Limit::kCache;
  if (limit != MTIER_WIRED_LIMIT) RefuseUnknownOption();
  return Arena::Limit::kWired;
}

}  // namespace

mtier_status mtier_get_usage(mtier_client* client, const char* bank, mtier_usage* usage) {
  return Guard([&] {
    Session& session = SessionOf(client);
    Arena::Figures figures = session.arena().Usage(ScopeOf(bank));
    // A transfer has just ended, and the segment that it kept is about to be given up.
    if (figures.cached_bytes > figures.cache_limit) {
      session.Tidy();
      figures = session.arena().Usage(ScopeOf(bank));
    }
    Fill(usage, {.active_bytes = figures.active_bytes,
                 .leased_bytes = figures.leased_bytes,
                 .leases_taken = figures.leases_taken,
                 .peak_bytes = figures.peak_bytes,
                 .cached_bytes = figures.cached_bytes,
                 .wired_bytes = figures.wired_bytes,
                 .memory_limit = figures.memory_limit,
                 .cache_limit = figures.cache_limit,
                 .wired_limit = figures.wired_limit});
  });
}

mtier_status mtier_reset_peak(mtier_client* client, const char* bank) {
  return Guard([&] { SessionOf(client).arena().ResetPeak(ScopeOf(bank)); });
}

mtier_status mtier_trim(mtier_client* client, const char* bank) {
  return Guard([&] { SessionOf(client).arena().ClearCache(ScopeOf(bank)); });
}

mtier_status mtier_set_limit(mtier_client* client, const char* bank, mtier_limit limit,
                             uint64_t bytes, uint64_t* before) {
  return Guard([&] {
    Session& session = SessionOf(client);
    const uint64_t earlier = session.arena().SetLimit(ScopeOf(bank), LimitOf(limit), bytes);
    if (before != nullptr) *before = earlier;
    if (limit == MTIER_CACHE_LIMIT) session.Tidy();
    // Only by giving up a segment can its pages be unlocked.
    if (limit == MTIER_WIRED_LIMIT && session.arena().Usage(ScopeOf(bank)).wired_bytes > bytes) {
      session.arena().ClearCache(ScopeOf(bank));
    }
  });
}

mtier_status mtier_report_usage(mtier_client* client) {
  return Guard([&] { SessionOf(client).connection().ReportTraffic(); });
}

uint64_t mtier_physical_memory() { return PhysicalMemory(); }

uint64_t mtier_recommended_working_set() { return RecommendedWorkingSet(); }

mtier_status mtier_describe_device(int32_t device, mtier_device_info* info) {
  return Guard([&] {
    const GpuFacts facts = DescribeGpu(device);
    mtier_device_info record = {.memory_bytes = facts.memory_bytes};
    facts.name.copy(record.name, sizeof record.name - 1);
    FormatGpuUuid(facts.uuid).copy(record.uuid, sizeof record.uuid - 1);
    Fill(info, record);
  });
}
