#include "client/connection/agents.h"

#include <cstring>

#include "client/base/variables.h"
#include "common/text.h"
#include "common/wire/frames.h"

namespace mtier::client {
namespace {

class AgentStore final : public Store {
 public:
  AgentStore(std::shared_ptr<AgentLink> link, const v1::Ticket& ticket, const std::string& bank)
      : link_(std::move(link)),
        ticket_(ticket),
        traits_{.place = "the agent at " + ticket.address(),
                .takes_any_address = true,
                .takes_gpu_memory = SwitchVariable("MTIER_GPU_DIRECT")} {
    const AgentLink::Terms terms = link_->Adopt(ticket, bank);
    traits_.most_requests = terms.queue_depth;
    traits_.most_bytes = terms.chunk_bytes;
  }
  ~AgentStore() override { link_->Drop(ticket_.lease_id(), for_share_); }

  const Traits& traits() const override { return traits_; }
  std::string Loss() const override { return link_->Loss(ticket_.lease_id()); }
  void KeepForShare() override { for_share_ = true; }

  void ReadAt(std::span<const PageRange> ranges, std::span<std::byte> to,
              std::optional<uint64_t> digest) override {
    v1::AgentRequest request;
    Describe(*request.mutable_read(), ranges, digest);
    Request(request, {}, to, digest.has_value());
  }

  void WriteAt(std::span<const PageRange> ranges, std::span<const std::byte> from,
               std::span<Checksum> checksums, bool agent_computes) override {
    v1::AgentRequest request;
    Describe(*request.mutable_write(), ranges,
             agent_computes ? std::nullopt : std::optional(Digest(checksums)));
    const v1::AgentReply reply = Request(request, from, {}, agent_computes);
    if (!agent_computes) return;
    if (reply.checksums().size() != checksums.size_bytes()) {
      Fail(Code::kInternal, "{} sent no checksums. Install matching versions", traits_.place);
    }
    std::memcpy(checksums.data(), reply.checksums().data(), checksums.size_bytes());
  }

 private:
  void Describe(v1::DataRequest& request, std::span<const PageRange> ranges,
                std::optional<uint64_t> digest) const {
    request.set_lease_id(ticket_.lease_id());
    if (digest) request.set_digest(*digest);
    for (const PageRange& range : ranges) {
      v1::PageRange& added = *request.add_ranges();
      added.set_offset(range.offset);
      added.set_length(range.length);
    }
  }

  v1::AgentReply Request(const v1::AgentRequest& request, std::span<const std::byte> from,
                         std::span<std::byte> to, bool on_gpu) {
    v1::AgentReply reply;
    bool sent = false;
    link_->Use(ticket_, [&](wire::Wire& wire) {
      sent = (!on_gpu || wire.TakesGpuMemory()) && Loss().empty();
      if (!sent) return;
      wire::Send(wire, request, from);
      reply = wire::Receive<v1::AgentReply>(wire);
      if (!reply.has_refusal() && !to.empty()) wire.Receive(to);
    });
    if (sent && !reply.has_refusal()) return reply;
    if (CodeFromWire(reply.refusal().code()) == Code::kNotFound)
      link_->NoteLost(ticket_.lease_id());
    if (const std::string loss = Loss(); !loss.empty()) throw Failure(Code::kDataLoss, loss);
    if (sent) {
      Fail(CodeFromWire(reply.refusal().code()), "{} says: {}", traits_.place,
           Printable(reply.refusal().message()));
    }
    Fail(Code::kUnsupported,
         "MTIER_GPU_DIRECT is set, but the way to {} cannot carry GPU memory. That needs "
         "transport=ucx and a UCX built with CUDA. Or unset it",
         traits_.place);
  }

  const std::shared_ptr<AgentLink> link_;
  const v1::Ticket ticket_;
  Traits traits_;
  bool for_share_ = false;
};

}  // namespace

std::unique_ptr<Store> Agents::OpenStore(const v1::Ticket& ticket, const std::string& bank) {
  return std::make_unique<AgentStore>(LinkFor(ticket, bank), ticket, bank);
}

std::shared_ptr<AgentLink> Agents::LinkFor(const v1::Ticket& ticket, const std::string& bank) {
  std::vector<std::shared_ptr<AgentLink>> spent;  // destroyed after the lock
  const std::lock_guard lock(mutex_);
  const std::string key = ticket.holder_id() + ticket.address();
  if (const auto known = links_.find(key); known != links_.end()) return known->second;

  std::erase_if(links_, [&](const auto& entry) {
    const std::shared_ptr<AgentLink>& link = entry.second;
    if (link.use_count() > 1 || !link->IsReplacedBy(ticket, bank)) return false;
    spent.push_back(link);
    return true;
  });
  auto link = std::make_shared<AgentLink>(ticket, arena_);
  return links_[key] = std::move(link);
}

void Agents::ReportPaths(v1::Report& report) {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, link] : links_) link->ReportPaths(report);
}

void Agents::Stop() {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, link] : links_) link->Stop();
}

}  // namespace mtier::client
