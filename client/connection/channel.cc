#include "client/connection/channel.h"

#include <arpa/inet.h>
#include <nghttp2/nghttp2.h>
#include <poll.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <optional>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mtier::client {
namespace {

constexpr size_t kMaxResponseBytes = 64 * kMiB;
// A message follows a byte that says whether it is compressed, and its length.
constexpr size_t kPrefixBytes = 5;

struct Exchange {
  std::string_view unsent;
  std::string body;
  std::optional<unsigned> status;
  std::string message;
  bool closed = false;
};

Exchange* ExchangeOf(nghttp2_session* session, int32_t stream) {
  return static_cast<Exchange*>(nghttp2_session_get_stream_user_data(session, stream));
}

std::string_view AsText(const uint8_t* bytes, size_t length) {
  return {reinterpret_cast<const char*>(bytes), length};
}

std::string PercentDecode(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    uint8_t byte = text[at];
    if (byte == '%' && at + 2 < text.size()) {
      const char* digits = text.data() + at + 1;
      uint8_t escaped = 0;
      if (std::from_chars(digits, digits + 2, escaped, 16).ptr == digits + 2) {
        byte = escaped;
        at += 2;
      }
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

int OnHeader(nghttp2_session* session, const nghttp2_frame* frame, const uint8_t* name,
             size_t name_length, const uint8_t* value, size_t value_length, uint8_t, void*) {
  Exchange* exchange = ExchangeOf(session, frame->hd.stream_id);
  if (exchange == nullptr) return 0;
  const std::string_view text = AsText(value, value_length);
  if (AsText(name, name_length) == "grpc-message") exchange->message = PercentDecode(text);
  if (unsigned status = 0; AsText(name, name_length) == "grpc-status" &&
                           std::from_chars(text.begin(), text.end(), status).ec == std::errc()) {
    exchange->status = status;
  }
  return 0;
}

int OnData(nghttp2_session* session, uint8_t, int32_t stream, const uint8_t* data, size_t length,
           void*) {
  Exchange* exchange = ExchangeOf(session, stream);
  if (exchange == nullptr) return 0;
  if (exchange->body.size() + length > kMaxResponseBytes) return NGHTTP2_ERR_CALLBACK_FAILURE;
  exchange->body += AsText(data, length);
  return 0;
}

int OnClose(nghttp2_session* session, int32_t stream, uint32_t, void*) {
  if (Exchange* exchange = ExchangeOf(session, stream)) exchange->closed = true;
  return 0;
}

ssize_t ProvideBody(nghttp2_session*, int32_t, uint8_t* buffer, size_t room, uint32_t* flags,
                    nghttp2_data_source* source, void*) {
  std::string_view& unsent = static_cast<Exchange*>(source->ptr)->unsent;
  const size_t length = unsent.copy(reinterpret_cast<char*>(buffer), room);
  unsent.remove_prefix(length);
  if (unsent.empty()) *flags |= NGHTTP2_DATA_FLAG_EOF;
  return static_cast<ssize_t>(length);
}

nghttp2_nv Header(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  return {bytes(name), bytes(value), name.size(), value.size(), NGHTTP2_NV_FLAG_NONE};
}

std::string Prefixed(std::string_view message) {
  const uint32_t length = htonl(static_cast<uint32_t>(message.size()));
  std::string framed(kPrefixBytes, '\0');
  std::memcpy(&framed[1], &length, sizeof length);
  return framed += message;
}

[[noreturn]] void FailUnreadable(std::string_view how) {
  Fail(Code::kUnavailable, "the answer on mtierd's socket cannot be read ({}). Is mtierd running?",
       how);
}

void Check(long result) {
  if (result < 0) FailUnreadable(nghttp2_strerror(static_cast<int>(result)));
}

nghttp2_session* NewSession() {
  nghttp2_session_callbacks* callbacks = nullptr;
  Check(nghttp2_session_callbacks_new(&callbacks));
  nghttp2_session_callbacks_set_on_header_callback(callbacks, OnHeader);
  nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, OnData);
  nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, OnClose);
  nghttp2_session* session = nullptr;
  const int result = nghttp2_session_client_new(&session, callbacks, nullptr);
  nghttp2_session_callbacks_del(callbacks);
  Check(result);
  return session;
}

}  // namespace

void FailHungUp() {
  throw HungUp(
      "mtierd closed the connection. See its log (journalctl -u mtierd), and try again once it "
      "runs");
}

void FailSilent() {
  Fail(Code::kTimeout,
       "mtierd did not answer in time. Check that it is not stopped, or raise MTIER_TIMEOUT");
}

Channel::Channel(PrivateFd socket)
    : socket_(std::move(socket)), session_(NewSession(), nghttp2_session_del) {
  Check(nghttp2_submit_settings(session_.get(), NGHTTP2_FLAG_NONE, nullptr, 0));
}

Channel::Reply Channel::Call(std::string_view method, std::string_view token,
                             std::string_view request, Deadline deadline) {
  const std::string path = fmt::format("/mtier.v1.Tier/{}", method);
  const std::array headers = {
      Header(":method", "POST"),  Header(":scheme", "http"),
      Header(":path", path),      Header(":authority", "localhost"),
      Header("te", "trailers"),   Header("content-type", "application/grpc"),
      Header(kTokenHeader, token)};
  const std::string body = Prefixed(request);
  Exchange exchange{.unsent = body};
  const nghttp2_data_provider provider{.source = {.ptr = &exchange}, .read_callback = ProvideBody};
  Check(nghttp2_submit_request(session_.get(), nullptr, headers.data(), headers.size(), &provider,
                               &exchange));
  for (Flush(deadline); !exchange.closed; Flush(deadline)) Receive(deadline);

  if (!exchange.status) FailHungUp();
  if (*exchange.status != 0) return {*exchange.status, ValidUtf8(exchange.message)};
  std::string response = exchange.body.substr(std::min(kPrefixBytes, exchange.body.size()));
  if (Prefixed(response) != exchange.body) FailUnreadable("it is not one plain gRPC message");
  return {0, std::move(response)};
}

void Channel::Cancel() const { shutdown(socket_.get(), SHUT_RDWR); }

void Channel::Flush(Deadline deadline) {
  std::string bytes;
  const uint8_t* frame = nullptr;
  while (const ssize_t length = nghttp2_session_mem_send(session_.get(), &frame)) {
    Check(length);
    bytes += AsText(frame, length);
  }
  for (std::string_view unsent = bytes; !unsent.empty();) {
    const ssize_t sent = send(socket_.get(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      unsent.remove_prefix(sent);
    } else if (errno != EAGAIN && errno != EINTR) {
      FailHungUp();
    } else if (!AwaitFd(socket_.get(), POLLOUT, deadline)) {
      FailSilent();
    }
  }
}

void Channel::Receive(Deadline deadline) {
  if (!AwaitFd(socket_.get(), POLLIN, deadline)) FailSilent();
  std::array<uint8_t, 16 * kKiB> bytes;
  const ssize_t length = recv(socket_.get(), bytes.data(), bytes.size(), 0);
  if (length < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (length <= 0) FailHungUp();
  Check(nghttp2_session_mem_recv(session_.get(), bytes.data(), length));
}

}  // namespace mtier::client
