// The C ABI: shares.
#include <algorithm>
#include <thread>

#include "client/abi/client.h"
#include "client/shares/manifest.h"
#include "common/sizes.h"

using namespace mtier;
using namespace mtier::client;

namespace {

using namespace std::chrono_literals;

constexpr mtier_attach_options kAttachDefaults = MTIER_ATTACH_OPTIONS_INIT;
// The daemon judges names. This only keeps a huge one from being sent.
constexpr size_t kMaxNameSent = 4096;
constexpr Clock::duration kFirstPause = 2ms;
constexpr Clock::duration kLongestPause = 50ms;
constexpr std::chrono::milliseconds kLongestAttach = std::chrono::years(100);
constexpr uint64_t kMoveChunkBytes = 16 * kMiB;

std::string NameOf(const char* name) {
  return {Required(name, "name"), strnlen(name, kMaxNameSent)};
}

// Points into `share`.
mtier_share_info InfoOf(const v1::Share& share) {
  return {.size = sizeof(mtier_share_info),
          .flags = (share.is_public() ? MTIER_PUBLIC : 0) | (share.keep() ? 0 : MTIER_TRANSIENT),
          .name = share.name().c_str(),
          .bank = share.bank().c_str(),
          .size_bytes = share.size_bytes(),
          .bank_id = share.bank_id(),
          .uid = share.uid(),
          .readers = share.readers(),
          .version = share.version()};
}

// The record, with all that it points to.
class AttachedShare : public mtier_share {
 public:
  AttachedShare(const v1::AttachResponse& response, uint64_t bytes)
      : mtier_share{sizeof(mtier_share), kNoBlock, nullptr, nullptr},
        share_(response.share()),
        info_(InfoOf(share_)),
        manifest_(response.manifest(), bytes) {
    info = &info_;
    manifest = &manifest_.record();
  }

 private:
  v1::Share share_;
  mtier_share_info info_;
  DecodedManifest manifest_;
};

void RequireNewer(const v1::Share& share, uint64_t than) {
  if (share.version() > than) return;
  Fail(Code::kNotFound,
       "share {} is at version {}, and one newer than {} was asked for. Publish it again, or wait "
       "longer",
       Quote(share.name()), share.version(), than);
}

DaemonSupplier::Attachment AttachNewer(DaemonSupplier& supplier, const std::string& name,
                                       int device, uint64_t than) {
  if (than == 0) return supplier.Attach(name, device);
  // Looking first saves fetching the manifest and mapping the old version at each poll.
  const v1::ListSharesResponse found = supplier.FindShare(name);
  for (const v1::Share& share : found.shares()) RequireNewer(share, than);
  DaemonSupplier::Attachment got = supplier.Attach(name, device);
  RequireNewer(got.response.share(), than);
  return got;
}

// A waiting call would hold one of the daemon's threads for each reader, so readers poll.
DaemonSupplier::Attachment AwaitShare(DaemonSupplier& supplier, const std::string& name,
                                      const mtier_attach_options& options) {
  const std::chrono::milliseconds wait(std::min<uint64_t>(options.wait_ms, kLongestAttach.count()));
  const Deadline deadline = Clock::now() + wait;
  for (auto pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    try {
      return AttachNewer(supplier, name, CheckedDevice(options.device), options.newer_than);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kNotFound || options.wait_ms == 0) throw;
      if (Clock::now() >= deadline)
        Fail(Code::kTimeout, "no publisher came in time: {}", failure.what());
    }
    std::this_thread::sleep_until(std::min(deadline, Clock::now() + pause));
  }
}

// Follows the block's earlier transfers.
void CopyAndWait(Session& session, Direction direction, const mtier_span& span) {
  if (const auto last = session.Start(direction, {&span, 1}, kHost, Cast(), {}, true))
    last->Finish();
}

std::optional<uint32_t> BankOfShare(DaemonSupplier& supplier, const std::string& name) {
  const v1::ListSharesResponse found = supplier.FindShare(name);
  if (found.has_offline_bank_id()) return found.offline_bank_id();
  if (!found.damaged().empty()) return found.damaged(0).bank_id();
  if (found.shares().empty() || found.shares(0).temporary()) return std::nullopt;
  const auto chain = supplier.Describe(std::to_string(found.shares(0).bank_id()), kHost);
  const v1::Bank& bank = chain.banks(0);
  // If a bank of memory grants nothing now, another will do, unless its allow_groups may matter.
  const bool in_memory = bank.kind() == v1::BANK_KIND_HOST || bank.kind() == v1::BANK_KIND_GPU;
  if (in_memory && bank.state() != "ready" && !found.shares(0).is_public()) return std::nullopt;
  return bank.id();
}

// Returns a block in `bank` that takes the place of `block`. On failure `block` stays.
BlockId MoveBlock(Session& session, BlockId block, uint64_t bytes, uint32_t bank) {
  const BlockId moved = session.arena().chooser().Allocate(
      {.bank = std::to_string(bank), .size = bytes, .dedicated = true});
  try {
    std::vector<std::byte> chunk(std::min(bytes, kMoveChunkBytes));
    for (uint64_t at = 0; at < bytes; at += chunk.size()) {
      const uint64_t length = std::min<uint64_t>(chunk.size(), bytes - at);
      CopyAndWait(session, Direction::kRead, {block, at, chunk.data(), length});
      CopyAndWait(session, Direction::kWrite, {moved, at, chunk.data(), length});
    }
    session.Free(block, {});
  } catch (...) {
    session.Free(moved, {});
    throw;
  }
  return moved;
}

}  // namespace

mtier_status mtier_find_share_bank(mtier_client* client, const char* name, int32_t* bank_id) {
  return Guard([&] {
    *Required(bank_id, "bank_id") = -1;
    if (const auto bank = BankOfShare(SessionOf(client).supplier(), NameOf(name))) {
      *bank_id = static_cast<int32_t>(*bank);
    }
  });
}

mtier_status mtier_publish(mtier_client* client, const char* name, mtier_block block,
                           const mtier_manifest* manifest, uint32_t flags) {
  return mtier_publish_versioned(client, name, block, manifest, flags, nullptr);
}

mtier_status mtier_publish_versioned(mtier_client* client, const char* name, mtier_block block,
                                     const mtier_manifest* manifest, uint32_t flags,
                                     uint64_t* version) {
  return Guard([&] {
    if ((flags & ~(MTIER_REPLACE | MTIER_PUBLIC | MTIER_TRANSIENT)) != 0) RefuseUnknownOption();
    Session& session = SessionOf(client);
    const Arena::Location place = session.arena().Locate(block);
    if (!place.dedicated || place.segment->read_only()) {
      Fail(Code::kInvalidArgument, "only a block allocated with MTIER_FOR_SHARE can be published");
    }
    v1::PublishRequest request;
    request.set_name(NameOf(name));
    request.set_manifest(EncodeManifest(*Required(manifest, "manifest"), place.size));
    request.set_replace((flags & MTIER_REPLACE) != 0);
    request.set_is_public((flags & MTIER_PUBLIC) != 0);
    request.set_transient((flags & MTIER_TRANSIENT) != 0);
    CopyAndWait(session, Direction::kRead, {block, 0, nullptr, 0});
    DaemonSupplier& supplier = session.supplier();
    supplier.CheckPublishable(*place.segment, request.name());
    if (request.replace() && place.movable) {
      const std::optional<uint32_t> home = BankOfShare(supplier, request.name());
      if (home && *home != place.bank_id) block = MoveBlock(session, block, place.size, *home);
    }
    const uint64_t published = supplier.Publish(session.arena().Surrender(block), request);
    if (version != nullptr) *version = published;
  });
}

mtier_status mtier_unpublish(mtier_client* client, const char* name) {
  return Guard([&] { SessionOf(client).supplier().Unpublish(NameOf(name)); });
}

mtier_status mtier_attach(mtier_client* client, const char* name,
                          const mtier_attach_options* options, const mtier_share** share) {
  return Guard([&] {
    *Required(share, "share") = nullptr;
    const auto given = CheckedOptions(options, kAttachDefaults, 0);
    if (given.reserved != 0) RefuseUnknownOption();
    Session& session = SessionOf(client);
    DaemonSupplier::Attachment got = AwaitShare(session.supplier(), NameOf(name), given);
    const uint64_t bytes = got.segment->size();
    auto attached = std::make_unique<AttachedShare>(got.response, bytes);
    attached->block = session.arena().Adopt(got.bank, std::move(got.segment), bytes);
    *share = attached.release();
  });
}

void mtier_share_release(const mtier_share* share) {
  delete static_cast<const AttachedShare*>(share);
}

mtier_status mtier_list_shares(mtier_client* client, const char* name,
                               void (*visit)(const mtier_share_info*, void*), void* context) {
  return Guard([&] {
    v1::ListSharesRequest request;
    if (name != nullptr) request.set_name(NameOf(name));
    const auto list =
        SessionOf(client).connection().Call<v1::ListSharesResponse>("ListShares", request);
    for (const v1::Share& share : list.shares()) {
      const mtier_share_info info = InfoOf(share);
      Required(visit, "visit")(&info, context);
    }
  });
}
