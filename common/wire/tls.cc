#include "common/wire/tls.h"

#include <gnutls/crypto.h>
#include <gnutls/gnutls.h>
#include <pthread.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>

namespace mtier::wire {
namespace {

constexpr char kAlgorithms[] =
    "NONE:+VERS-TLS1.3:+ECDHE-PSK:+GROUP-X25519:+AES-128-GCM:+AEAD:+SIGN-ALL";
constexpr std::string_view kDaemonKeyName = "daemon";
constexpr size_t kMaxRecordBytes = 16 << 10;
// Records go to and from the kernel in batches, which are small enough to stay in the cache.
constexpr size_t kBatchBytes = 128 << 10;

// GnuTLS takes global locks while it sets up a session, and none for records. A child must not
// inherit one that is held, so a fork waits for this.
std::mutex setting_up;

[[gnu::constructor]] void PrepareGnutls() {
  // Never undone, or an exit would free the library's state under the threads that still use it.
  gnutls_global_init();
  const auto unlock = [] { setting_up.unlock(); };
  pthread_atfork([] { setting_up.lock(); }, unlock, unlock);
}

void CheckTls(int result) {
  if (result < 0) Fail(Code::kInternal, "cannot use TLS: {}", gnutls_strerror(result));
}

gnutls_datum_t DatumOf(std::string_view text) {
  return {reinterpret_cast<unsigned char*>(const_cast<char*>(text.data())),
          static_cast<unsigned>(text.size())};
}

std::string_view TextOf(const gnutls_datum_t& datum) {
  return {reinterpret_cast<const char*>(datum.data), datum.size};
}

std::string KeyNamed(std::string_view token, std::string_view name) {
  if (name == kDaemonKeyName) return std::string(token);
  std::string key(gnutls_hmac_get_len(GNUTLS_MAC_SHA256), '\0');
  CheckTls(gnutls_hmac_fast(GNUTLS_MAC_SHA256, token.data(), token.size(), name.data(), name.size(),
                            key.data()));
  return key;
}

template <typename Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, void (*)(Pointer)>;

template <typename Pointer>
Owned<Pointer> Make(void (*destroy)(Pointer), auto create, auto... arguments) {
  Pointer made = nullptr;
  CheckTls(create(&made, arguments...));
  return {made, destroy};
}

}  // namespace

std::string KeyName(std::string_view holder_id) {
  std::string name(holder_id.empty() ? kDaemonKeyName : "holder ");
  for (const unsigned char byte : holder_id) name += fmt::format("{:02x}", byte);
  return name;
}

std::string HolderKey(std::string_view token, std::string_view holder_id) {
  return KeyNamed(token, KeyName(holder_id));
}

struct TlsSession::State {
  explicit State(unsigned side) : handle(Make(gnutls_deinit, gnutls_init, side | kFlags)) {
    CheckTls(gnutls_priority_set_direct(get(), kAlgorithms, nullptr));
    gnutls_handshake_set_timeout(get(), 0);
    gnutls_transport_set_ptr(get(), this);
    gnutls_transport_set_pull_function(get(), Pull);
    gnutls_transport_set_push_function(get(), Push);
  }

  gnutls_session_t get() const { return handle.get(); }

  // No exception may pass through the library that calls these three.
  static ssize_t Pull(void* pointer, void* to, size_t size) noexcept {
    State& state = *static_cast<State*>(pointer);
    if (state.input.empty()) {
      state.wanted = size;
      gnutls_transport_set_errno(state.get(), EAGAIN);
      return -1;
    }
    size = std::min(size, state.input.size());
    std::memcpy(to, state.input.data(), size);
    state.input = state.input.subspan(size);
    return static_cast<ssize_t>(size);
  }

  static ssize_t Push(void* pointer, const void* from, size_t size) noexcept try {
    static_cast<State*>(pointer)->output.append(static_cast<const char*>(from), size);
    return static_cast<ssize_t>(size);
  } catch (const std::bad_alloc&) {
    gnutls_transport_set_errno(static_cast<State*>(pointer)->get(), ENOMEM);
    return -1;
  }

  static int FindKey(gnutls_session_t session, const gnutls_datum_t* name,
                     gnutls_datum_t* key) noexcept try {
    const State& state = *static_cast<State*>(gnutls_transport_get_ptr(session));
    const std::string found = KeyNamed(state.token, TextOf(*name));
    key->data = static_cast<unsigned char*>(gnutls_malloc(found.size()));
    if (key->data == nullptr) return -1;
    key->size = found.size();
    std::ranges::copy(found, key->data);
    return 0;
  } catch (const std::exception&) {
    return -1;
  }

  static constexpr unsigned kFlags = GNUTLS_NONBLOCK | GNUTLS_NO_TICKETS;

  std::string token;                  // at an agent
  std::shared_ptr<void> credentials;  // outlive the handle
  Owned<gnutls_session_t> handle;
  std::span<const std::byte> input;
  size_t wanted = 0;  // by the library, when it last found no input
  std::string output;
  bool established = false;
};

TlsSession TlsSession::OfCaller(const std::string& key_name, std::string_view key) {
  const std::lock_guard lock(setting_up);
  auto state = std::make_unique<State>(GNUTLS_CLIENT);
  auto psk = Make(gnutls_psk_free_client_credentials, gnutls_psk_allocate_client_credentials);
  const gnutls_datum_t datum = DatumOf(key);
  CheckTls(
      gnutls_psk_set_client_credentials(psk.get(), key_name.c_str(), &datum, GNUTLS_PSK_KEY_RAW));
  CheckTls(gnutls_credentials_set(state->get(), GNUTLS_CRD_PSK, psk.get()));
  state->credentials = std::move(psk);
  return TlsSession(std::move(state));
}

TlsSession TlsSession::OfAgent(std::string token) {
  const std::lock_guard lock(setting_up);
  auto state = std::make_unique<State>(GNUTLS_SERVER);
  auto psk = Make(gnutls_psk_free_server_credentials, gnutls_psk_allocate_server_credentials);
  gnutls_psk_set_server_credentials_function2(psk.get(), State::FindKey);
  CheckTls(gnutls_credentials_set(state->get(), GNUTLS_CRD_PSK, psk.get()));
  state->credentials = std::move(psk);
  state->token = std::move(token);
  return TlsSession(std::move(state));
}

TlsSession::TlsSession(std::unique_ptr<State> state) : state_(std::move(state)) {}
TlsSession::TlsSession(TlsSession&&) noexcept = default;
TlsSession& TlsSession::operator=(TlsSession&&) noexcept = default;
TlsSession::~TlsSession() = default;

std::string TlsSession::Handshake(std::string_view records) {
  const std::lock_guard lock(setting_up);
  State& state = *state_;
  state.input = std::as_bytes(std::span(records));
  int result = 0;
  do {
    result = gnutls_handshake(state.get());
  } while (result == GNUTLS_E_AGAIN && !state.input.empty());
  state.input = {};
  if (result == GNUTLS_E_RECEIVED_ILLEGAL_PARAMETER || result == GNUTLS_E_DECRYPTION_FAILED) {
    Fail(Code::kPermission,
         "the node's token is not the agent's. Give the node's bank and the agent the same "
         "token_file");
  }
  if (result != 0 && result != GNUTLS_E_AGAIN) {
    Fail(Code::kUnsupported,
         "the TLS handshake failed ({}). Check the agent's address, and install matching versions",
         gnutls_strerror(result));
  }
  state.established = result == 0 && gnutls_kx_get(state.get()) == GNUTLS_KX_ECDHE_PSK;
  return std::exchange(state.output, {});
}

bool TlsSession::established() const { return state_->established; }

std::string TlsSession::key_name() const {
  gnutls_datum_t name{};
  CheckTls(gnutls_psk_server_get_username2(state_->get(), &name));
  return std::string(TextOf(name));
}

void TlsWire::Send(std::initializer_list<std::span<const std::byte>> parts) {
  TlsSession::State& state = *session_.state_;
  for (auto part : parts) {
    while (!part.empty()) {
      if (state.output.size() >= kBatchBytes) Flush();
      const ssize_t taken = gnutls_record_send(state.get(), part.data(), part.size());
      if (taken < 0) throw Broken(gnutls_strerror(static_cast<int>(taken)));
      part = part.subspan(taken);
    }
  }
  Flush();
}

void TlsWire::Flush() {
  std::string& output = session_.state_->output;
  tcp_.Send({std::as_bytes(std::span(output))});
  output.clear();
}

void TlsWire::Receive(std::span<std::byte> part) {
  TlsSession::State& state = *session_.state_;
  while (!part.empty()) {
    state.wanted = 0;
    const ssize_t got = gnutls_record_recv(state.get(), part.data(), part.size());
    if (got == 0) throw Broken("the connection was closed");
    if (got > 0) {
      part = part.subspan(got);
    } else if (got != GNUTLS_E_AGAIN) {
      throw Corrupted(fmt::format("a TLS record was damaged on the way ({})",
                                  gnutls_strerror(static_cast<int>(got))));
    } else if (state.wanted > 0) {
      Fill(part.size());
    }
  }
}

// Reads ahead, but never past the message: its ciphertext is at least as long as its plaintext,
// less the one record that may have partly arrived.
void TlsWire::Fill(size_t plain_bytes_due) {
  TlsSession::State& state = *session_.state_;
  const size_t certain = plain_bytes_due - std::min(plain_bytes_due, kMaxRecordBytes);
  const size_t size = std::max(state.wanted, std::min(certain, kBatchBytes));
  if (received_.size() < size) received_.resize(size);
  const std::span batch(received_.data(), size);
  tcp_.Receive(batch);
  state.input = batch;
}

bool TlsWire::Await(Deadline deadline) {
  return gnutls_record_check_pending(session_.state_->get()) > 0 || tcp_.Await(deadline);
}

}  // namespace mtier::wire
