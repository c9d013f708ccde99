// A data connection moves a client's pages, one request at a time. A client opens several, so that
// network and drives overlap.
//
// One run of a mapped segment goes straight to or from the wire. All else is staged.
#include <algorithm>

#include "common/checksums.h"
#include "common/sizes.h"
#include "daemon/agent/roles.h"
#include "daemon/agent/runs.h"

namespace mtier::daemon::agent {
namespace {

class DataRequestHandler {
 public:
  DataRequestHandler(Context& context, wire::Wire& wire, RemoteClientTable::Connection& connection)
      : context_(context), wire_(wire), connection_(connection) {}

  void Write(const v1::DataRequest& request) {
    // Too many bytes cannot be taken in, so that refusal ends the connection.
    const uint64_t total = TotalOf(request, context_.settings.chunk);
    v1::AgentReply reply;
    bool received = false;
    try {
      const ClientSession::Use use(connection_.session(), request.lease_id(), connection_.socket());
      const Region& region = use.region();
      if (!region.writable()) {
        Fail(Code::kPermission, "a share cannot be written to. Publish a new version of it");
      }
      const std::vector<Run> runs = RunsOf(request, region.size());
      const std::span<std::byte> pages = PlaceFor(region, runs, total);
      Receive(pages);
      received = true;
      if (request.has_digest()) {
        Verify(pages, request, "were damaged on the way to the agent");
      } else {
        const auto checksums = std::as_bytes(ChecksumsOf(pages));
        reply.set_checksums(checksums.data(), checksums.size());
      }
      if (buffer_) CopyRuns(region, runs, &Region::Write);
    } catch (const wire::Broken&) {
      throw;
    } catch (const Failure& failure) {
      if (!received) Receive(Stage(total));
      reply = Refuse(failure);
    }
    buffer_.reset();
    wire::Send(wire_, reply);
  }

  void Read(const v1::DataRequest& request) {
    try {
      const uint64_t total = TotalOf(request, context_.settings.chunk);
      const ClientSession::Use use(connection_.session(), request.lease_id(), connection_.socket());
      const Region& region = use.region();
      const std::vector<Run> runs = RunsOf(request, region.size());
      const std::span<std::byte> pages = PlaceFor(region, runs, total);
      if (buffer_) CopyRuns(region, runs, &Region::Read);
      if (request.has_digest()) Verify(pages, request, "are damaged at the agent");
      CountingStalls([&] { wire::Send(wire_, v1::AgentReply(), pages); });
      buffer_.reset();
    } catch (const wire::Broken&) {
      throw;
    } catch (const Failure& failure) {
      buffer_.reset();
      wire::Send(wire_, Refuse(failure));
    }
  }

 private:
  std::span<std::byte> PlaceFor(const Region& region, const std::vector<Run>& runs,
                                uint64_t total) {
    if (region.memory() == nullptr || runs.size() != 1) return Stage(total);
    return {region.memory() + runs[0].offset, total};
  }

  // Each connection of a stopped client would hold a buffer until it timed out. So when the first
  // times out, those that are waiting for a buffer give up too.
  std::span<std::byte> Stage(uint64_t total) {
    const uint64_t stalls = connection_.stalls();
    buffer_.emplace(context_.staging, [&] {
      return connection_.stalls() != stalls || HasEnded(connection_.socket());
    });
    return {buffer_->data(), total};
  }

  void CountingStalls(const auto& transfer) {
    const Deadline stalled_by = Clock::now() + context_.settings.timeout();
    try {
      transfer();
    } catch (const wire::Broken&) {
      if (buffer_ && Clock::now() >= stalled_by) ++connection_.stalls();
      throw;
    }
  }

  void Receive(std::span<std::byte> pages) {
    if (!pages.empty()) CountingStalls([&] { wire_.Receive(pages); });
  }

  // Between the buffer and the region, by Region::Read or Region::Write.
  void CopyRuns(const Region& region, const std::vector<Run>& runs, auto copy) {
    FairSemaphore::Permit worker;
    if (region.memory() == nullptr) {
      worker = context_.workers.Acquire([this] { return HasEnded(connection_.socket()); });
    }
    std::byte* next = buffer_->data();
    for (const Run& run : runs) {
      (region.*copy)(run.offset, std::span(next, run.length));
      next += run.length;
    }
  }

  std::span<const Checksum> ChecksumsOf(std::span<const std::byte> pages) {
    checksums_.resize(pages.size() / kPageBytes);
    ChecksumPages(pages.data(), checksums_);
    return checksums_;
  }

  void Verify(std::span<const std::byte> pages, const v1::DataRequest& request,
              std::string_view otherwise) {
    if (Digest(ChecksumsOf(pages)) == request.digest()) return;
    Fail(Code::kDataLoss, "{} of lease {} do not match their checksums: they {}",
         FormatSize(pages.size()), request.lease_id(), otherwise);
  }

  v1::AgentReply Refuse(const Failure& failure) {
    // These tell of the network or the drives, and the rest only of the caller.
    if (failure.code() == Code::kDataLoss || failure.code() == Code::kOutOfMemory) {
      context_.log.Warn(failure.what());
    }
    return RefusalOf(failure);
  }

  Context& context_;
  wire::Wire& wire_;
  RemoteClientTable::Connection& connection_;
  std::optional<StagingPool::Buffer> buffer_;  // only during a request
  std::vector<Checksum> checksums_;
};

}  // namespace

void ServeDataConnection(Context& context, wire::Wire& wire,
                         RemoteClientTable::Connection& connection) {
  DataRequestHandler handler(context, wire, connection);
  while (true) {
    const v1::AgentRequest request = NextRequest(wire);
    connection.MarkActive();
    if (request.has_write()) {
      handler.Write(request.write());
    } else if (request.has_read()) {
      handler.Read(request.read());
    } else {
      FailMisplaced(request, "a data connection");
    }
  }
}

}  // namespace mtier::daemon::agent
