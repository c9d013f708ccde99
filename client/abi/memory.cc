// The C ABI: this client's figures and limits.
#include "client/abi/client.h"
#include "client/segments/gpu.h"
#include "common/gpu_uuid.h"

using namespace mtier;
using namespace mtier::client;

static_assert(MTIER_NO_LIMIT == kMaxBytes);

namespace {

SegmentCache::Scope ScopeOf(const char* bank) {
  return bank == nullptr ? SegmentCache::Scope() : SegmentCache::Scope(BankText(bank));
}

}  // namespace

mtier_status mtier_get_usage(mtier_client* client, const char* bank, mtier_usage* usage) {
  return Guard([&] {
    SegmentCache& cache = SessionOf(client).arena().cache();
    mtier_usage figures = cache.Usage(ScopeOf(bank));
    // A transfer has just ended, and the segment that it kept is about to be given up.
    if (figures.cached_bytes > figures.cache_limit) {
      cache.ReleaseSurplus();
      figures = cache.Usage(ScopeOf(bank));
    }
    Fill(usage, figures);
  });
}

mtier_status mtier_reset_peak(mtier_client* client, const char* bank) {
  return Guard([&] { SessionOf(client).arena().cache().ResetPeak(ScopeOf(bank)); });
}

mtier_status mtier_trim(mtier_client* client, const char* bank) {
  return Guard([&] { SessionOf(client).Trim(ScopeOf(bank)); });
}

mtier_status mtier_set_limit(mtier_client* client, const char* bank, mtier_limit limit,
                             uint64_t bytes, uint64_t* before) {
  return Guard([&] {
    Session& session = SessionOf(client);
    SegmentCache& cache = session.arena().cache();
    if (limit < MTIER_MEMORY_LIMIT || limit > MTIER_WIRED_LIMIT) RefuseUnknownOption();
    const uint64_t earlier = cache.SetLimit(ScopeOf(bank), limit, bytes);
    if (before != nullptr) *before = earlier;
    // Only by giving up a segment can its pages be unlocked.
    if (limit == MTIER_WIRED_LIMIT && cache.Usage(ScopeOf(bank)).wired_bytes > bytes) {
      session.Trim(ScopeOf(bank));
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
