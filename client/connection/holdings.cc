#include "client/connection/holdings.h"

#include <algorithm>

#include "common/protocol.h"

namespace mtier::client {

void Holdings::Add(v1::Declaration declaration, const std::shared_ptr<DaemonLink>& link) {
  const uint64_t lease = declaration.lease_id();
  const std::lock_guard lock(mutex_);
  held_[lease] = {std::move(declaration), link, link};
}

void Holdings::Release(uint64_t lease) {
  std::unique_lock lock(mutex_);
  const auto held = held_.extract(lease);
  lock.unlock();
  if (const auto link = held ? held.mapped().told.lock() : nullptr) link->Release(lease);
}

void Holdings::NeverDeclare(uint64_t lease) {
  const std::lock_guard lock(mutex_);
  held_.at(lease).never_declared = true;
}

void Holdings::Keep(const std::string& name, uint64_t version_id,
                    const std::shared_ptr<DaemonLink>& link) {
  const std::lock_guard lock(mutex_);
  kept_[name] = {version_id, link};
}

void Holdings::StopKeeping(const std::string& name) {
  const std::lock_guard lock(mutex_);
  kept_.erase(name);
}

bool Holdings::empty() const {
  const std::lock_guard lock(mutex_);
  return kept_.empty() &&
         std::ranges::all_of(held_, [](auto& one) { return one.second.never_declared; });
}

void Holdings::Declare(const std::shared_ptr<DaemonLink>& link) {
  while (true) {
    const v1::DeclareRequest request = NextRequest(link);
    if (request.declarations().empty() && request.kept_version_ids().empty()) return;
    try {
      link->Call<v1::DeclareResponse>("Declare", request);
    } catch (const Failure& failure) {
      // A daemon that refuses would refuse again, and the client can do without being counted.
      if (failure.code() == Code::kUnavailable || failure.code() == Code::kTimeout) {
        RecordDeclared(request, link, false);
        throw;
      }
    }
    RecordDeclared(request, link, true);
  }
}

v1::DeclareRequest Holdings::NextRequest(const std::shared_ptr<DaemonLink>& link) {
  v1::DeclareRequest request;
  const std::lock_guard lock(mutex_);
  for (const auto& [lease, held] : held_) {
    if (request.declarations_size() == kMaxDeclarations) break;
    if (!held.never_declared && held.counted_by.lock() != link)
      *request.add_declarations() = held.declaration;
  }
  for (const auto& [name, kept] : kept_) {
    if (request.kept_version_ids_size() == kMaxDeclarations) break;
    if (kept.counted_by.lock() != link) request.add_kept_version_ids(kept.version_id);
  }
  return request;
}

// What was released during the call is released again, or that might have overtaken the call.
void Holdings::RecordDeclared(const v1::DeclareRequest& request,
                              const std::shared_ptr<DaemonLink>& link, bool counted) {
  std::vector<uint64_t> gone;
  std::unique_lock lock(mutex_);
  for (const v1::Declaration& declared : request.declarations()) {
    const auto held = held_.find(declared.lease_id());
    if (held == held_.end()) {
      gone.push_back(declared.lease_id());
      continue;
    }
    held->second.told = link;
    if (counted) held->second.counted_by = link;
  }
  for (auto& [name, kept] : kept_) {
    if (counted && std::ranges::count(request.kept_version_ids(), kept.version_id) > 0) {
      kept.counted_by = link;
    }
  }
  lock.unlock();
  for (const uint64_t lease : gone) link->Release(lease);
}

}  // namespace mtier::client
