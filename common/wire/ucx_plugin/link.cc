#include "common/wire/ucx_plugin/link.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <utility>

#include "common/checksums.h"
#include "common/unix_socket.h"
#include "common/wire/ucx_plugin/log.h"

namespace mtier::wire::ucx {
namespace {

constexpr ucp_tag_t kWholeTag = ~ucp_tag_t{0};
constexpr std::chrono::milliseconds kDrainTime(20);
constexpr const char* kClosed = "the connection was closed";

// Goes before a worker's address, which UCX reads with no checks and no length.
struct AddressPrefix {
  uint64_t hash;
  uint64_t segment_bytes;
};

bool InProgress(void* request) { return ucp_request_check_status(request) == UCS_INPROGRESS; }

ucp_request_param_t ParamsFor(const BounceBuffer::Place& place) {
  if (place.registration == nullptr) return {};
  return {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH,
          .memh = static_cast<ucp_mem_h>(place.registration)};
}

// At exit UCX's libraries free their globals under any thread that is still using them, their own
// included. So every link is stopped first.
struct Registry {
  const pid_t process = getpid();
  Mutex mutex;
  std::set<Link*> links GUARDED_BY(mutex);
  bool exiting GUARDED_BY(mutex) = false;
};

// Never destroyed, since threads may outlive main.
Registry& registry = *new Registry;

// A forked child shares the parent's sockets and epoll sets, and must leave them alone.
bool InChild() { return getpid() != registry.process; }

// Starts each call, before it takes a lock that a child may have inherited held.
LogCapture BeginCall() {
  if (InChild()) throw Broken("the wire belongs to the process that this one was forked from");
  return {};
}

void StopAll() {
  if (InChild()) return;
  const MutexLock lock(registry.mutex);
  registry.exiting = true;
  for (Link* link : registry.links) link->Stop();
}

std::unique_ptr<UcxWire> Open(int socket, Timeout timeout, const Options& options) {
  const LogCapture capture = BeginCall();
  std::unique_ptr<Link> link;  // its destructor takes the lock
  const MutexLock lock(registry.mutex);
  if (registry.exiting) return nullptr;
  const Context& context = ContextFor(socket, options);
  // Only now, so that it runs before the handlers of the drivers that UCX has just loaded.
  [[maybe_unused]] static const int kHooked = std::atexit(StopAll);
  link = std::make_unique<Link>(context, socket, timeout);
  registry.links.insert(link.get());
  return link;
}

}  // namespace

Link::Link(const Context& context, int socket, Timeout timeout)
    : context_(context), socket_(socket), timeout_(timeout) {
  const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  ucs_status_t status = ucp_worker_create(context.handle, &params, &worker_);
  if (status == UCS_OK) status = ucp_worker_get_efd(worker_, &events_);
  if (status == UCS_OK) status = ucp_worker_query(worker_, &attributes);
  if (status != UCS_OK) Break("it cannot make a worker: " + Explain(status));

  const std::string_view own(reinterpret_cast<char*>(attributes.address),
                             attributes.address_length);
  const AddressPrefix prefix = {Hash(own), context.segment_bytes};
  address_.append(reinterpret_cast<const char*>(&prefix), sizeof prefix).append(own);
  ucp_worker_release_address(worker_, attributes.address);
}

Link::~Link() {
  if (InChild()) return;
  Stop();
  const MutexLock lock(registry.mutex);
  registry.links.erase(this);
}

void Link::Connect(const std::string& prefixed_address, uint64_t tag) {
  const LogCapture capture = BeginCall();
  const MutexLock lock(mutex_);
  std::string_view peer_address = prefixed_address;
  if (worker_ == nullptr) throw Broken(cause_);
  AddressPrefix prefix{};
  peer_address.remove_prefix(peer_address.copy(reinterpret_cast<char*>(&prefix), sizeof prefix));
  if (peer_address.empty() || Hash(peer_address) != prefix.hash) {
    Break("what the peer sent is not a UCX address");
  }
  if (prefix.segment_bytes != context_.segment_bytes) {
    Break(fmt::format("UCX_TCP_RX_SEG_SIZE is {} here and {} at the peer. Set both alike",
                      context_.segment_bytes, prefix.segment_bytes));
  }
  const auto on_error = [](void* link, ucp_ep_h, ucs_status_t status) {
    static_cast<Link*>(link)->peer_status_ = status;
  };
  const ucp_ep_params_t params{
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(peer_address.data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {on_error, this}};
  ucp_ep_h endpoint = nullptr;
  if (const ucs_status_t status = ucp_ep_create(worker_, &params, &endpoint); status != UCS_OK) {
    Break("UCX cannot reach the peer: " + Explain(status));
  }
  endpoint_ = endpoint;
  tag_ = tag;
}

void Link::Send(std::initializer_list<std::span<const std::byte>> parts) {
  const LogCapture capture = BeginCall();
  const MutexLock lock(mutex_);
  CheckConnected();
  if (std::ranges::all_of(parts, std::ranges::empty)) return;
  // A send that finishes at once would never look.
  if (peer_status_ != UCS_OK || AwaitFd(socket_, POLLRDHUP, Clock::now())) Break(kClosed);
  requests_.reserve(parts.size());
  for (const auto part : parts) {
    if (part.empty()) continue;
    const BounceBuffer::Place place = PlaceFor(part);
    const bool bounces = place.data != part.data();
    if (bounces) std::memcpy(place.data, part.data(), part.size());
    const ucp_request_param_t params = ParamsFor(place);
    Track(ucp_tag_send_nbx(endpoint_, place.data, part.size(), tag_, &params));
    if (bounces) Finish();
  }
  Finish();
  // A send is done once UCX has copied its last segment, which moves only while the worker is
  // driven. An empty message behind it is done only when that segment has left.
  const ucp_request_param_t params{};
  Track(ucp_tag_send_nbx(endpoint_, nullptr, 0, ~tag_, &params));
  Finish();
}

void Link::Receive(std::span<std::byte> part) {
  const LogCapture capture = BeginCall();
  const MutexLock lock(mutex_);
  CheckConnected();
  const size_t size = part.size();
  if (size == 0) return;
  requests_.reserve(1);
  DropTrailers();
  received_ = 0;
  const BounceBuffer::Place place = PlaceFor(part);
  ucp_request_param_t params = ParamsFor(place);
  // Some versions leave the length out of a receive that finishes at once.
  params.op_attr_mask |=
      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
  params.user_data = this;
  params.cb.recv = [](void*, ucs_status_t status, const ucp_tag_recv_info_t* info, void* link) {
    if (status == UCS_OK) static_cast<Link*>(link)->received_ = info->length;
  };
  Track(ucp_tag_recv_nbx(worker_, place.data, size, tag_, kWholeTag, &params));
  Finish();
  if (received_ != size) Break(fmt::format("{} bytes came where {} were due", received_, size));
  if (place.data != part.data()) std::memcpy(part.data(), place.data, size);
}

bool Link::Await(Deadline deadline) {
  const LogCapture capture = BeginCall();
  const MutexLock lock(mutex_);
  CheckConnected();
  ucp_tag_recv_info_t info;
  while (ucp_tag_probe_nb(worker_, tag_, kWholeTag, /*remove=*/0, &info) == nullptr) {
    const Step step = Advance(deadline);
    if (step == Step::kEnded) break;  // as on a socket, it is the Receive that says so
    if (step == Step::kWoke && Clock::now() >= deadline) return false;
  }
  return true;
}

void Link::Stop() {
  stopping_ = true;
  const LogCapture capture;
  const MutexLock lock(mutex_);
  TearDown();
}

BounceBuffer::Place Link::PlaceFor(std::span<const std::byte> part) try {
  return bounce_.PlaceFor(part);
} catch (const std::exception& error) {
  Break(error.what());
}

// The empty messages that end each Send.
void Link::DropTrailers() {
  const ucp_request_param_t params{};
  ucp_tag_recv_info_t info;
  while (ucp_tag_message_h message = ucp_tag_probe_nb(worker_, ~tag_, kWholeTag, 1, &info)) {
    Track(ucp_tag_msg_recv_nbx(worker_, nullptr, 0, message, &params));
    Finish();
  }
}

void Link::Track(ucs_status_ptr_t request) {
  if (UCS_PTR_IS_ERR(request)) Break("UCX failed: " + Explain(UCS_PTR_STATUS(request)));
  if (request != nullptr) requests_.push_back(request);
}

// Waits for all of requests_.
void Link::Finish() {
  Deadline deadline = Clock::now() + timeout_;
  while (!requests_.empty()) {
    const ucs_status_t status = ucp_request_check_status(requests_.back());
    if (status == UCS_OK) {
      ucp_request_free(requests_.back());
      requests_.pop_back();
      continue;
    }
    if (status == UCS_ERR_MESSAGE_TRUNCATED) Break("more bytes came than were due");
    if (status != UCS_INPROGRESS) Break(fmt::format("{}: {}", kClosed, ucs_status_string(status)));

    const bool late = Clock::now() >= deadline;
    const Step step = Advance(deadline);
    if (step == Step::kEnded) Break(kClosed);
    if (step == Step::kMoved) deadline = Clock::now() + timeout_;
    if (step == Step::kWoke && late) {
      Break(fmt::format("no answer for {:.1f} s", static_cast<double>(timeout_.count()) / 1e3));
    }
  }
}

// Does what work there is, or else sleeps. What came before the end is still delivered.
Link::Step Link::Advance(Deadline deadline) {
  if (!stopping_) {
    if (ucp_worker_progress(worker_) > 0) return Step::kMoved;
    if (socket_ended_ || peer_status_ != UCS_OK) return Step::kEnded;
    const ucs_status_t status = ucp_worker_arm(worker_);
    if (status == UCS_ERR_BUSY) return Step::kWoke;
    if (status != UCS_OK) Break("UCX failed: " + Explain(status));
    // Some RDMA devices give no event for what ended just before they were armed.
    if (ucp_worker_progress(worker_) > 0) return Step::kMoved;

    std::array<pollfd, 2> watched = {{{events_, POLLIN, 0}, {socket_, POLLRDHUP, 0}}};
    {
      const MutexUnlock unlock(mutex_);
      poll(watched.data(), watched.size(), MillisecondsUntil(deadline));
    }
    socket_ended_ = watched[1].revents != 0;
  }
  if (stopping_) Break("the process is exiting");
  return Step::kWoke;
}

void Link::CheckConnected() const {
  if (endpoint_ == nullptr) throw Broken(cause_);
}

void Link::Break(const std::string& cause) {
  TearDown();
  cause_ = cause;
  throw Broken(cause);
}

void Link::TearDown() {
  if (worker_ == nullptr) return;
  for (void* request : requests_) ucp_request_cancel(worker_, request);
  if (endpoint_ != nullptr) {
    const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                     .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void* closing = ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &params);
    if (UCS_PTR_IS_PTR(closing)) requests_.push_back(closing);
  }
  // Bounded, since a message that has come in part never ends.
  const Deadline deadline = Clock::now() + kDrainTime;
  while (std::ranges::any_of(requests_, InProgress) && Clock::now() < deadline) {
    if (ucp_worker_progress(worker_) == 0) poll(nullptr, 0, 1);
  }
  for (void* request : requests_) ucp_request_free(request);
  requests_.clear();
  ucp_worker_destroy(std::exchange(worker_, nullptr));
}

}  // namespace mtier::wire::ucx

const mtier::wire::ucx::Plugin* mtier_ucx_plugin() {
  namespace ucx = mtier::wire::ucx;
  static std::once_flag once;
  std::call_once(once, ucx::RedirectLog);
  static constexpr ucx::Plugin kPlugin = {ucx::kPluginVersion, ucx::Open, ucx::LeaveOutCuda};
  return &kPlugin;
}
