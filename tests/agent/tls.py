"""A caller's TLS session with a pre-shared key, which Python's ssl module lacks before 3.13.

It uses OpenSSL, so the agent's GnuTLS is tested against another implementation.
"""

import ctypes
import weakref
from ctypes import c_char_p, c_int, c_uint, c_void_p

_ssl = ctypes.CDLL("libssl.so.3")
for _name in ("TLS_client_method", "SSL_CTX_new", "SSL_new", "BIO_s_mem", "BIO_new"):
    getattr(_ssl, _name).restype = type("Pointer", (c_void_p,), {})  # which stays a pointer
_ssl.SSL_get_version.restype = c_char_p
_GiveKey = ctypes.CFUNCTYPE(c_uint, c_void_p, c_char_p, c_void_p, c_uint, c_void_p, c_uint)
_CONTEXT = _ssl.SSL_CTX_new(_ssl.TLS_client_method())
_SET_GROUPS, _NEGOTIATED_GROUP = 92, 134
_ssl.SSL_CTX_ctrl(_CONTEXT, _SET_GROUPS, 0, b"X25519")


class Session:
    """Turns bytes into bytes, and has no socket."""

    def __init__(self, identity, key):
        def give_key(_session, _hint, identity_to, _room, key_to, _key_room):
            ctypes.memmove(identity_to, identity + b"\0", len(identity) + 1)
            ctypes.memmove(key_to, key, len(key))
            return len(key)

        self._give_key = _GiveKey(give_key)
        self._handle = _ssl.SSL_new(_CONTEXT)
        weakref.finalize(self, _ssl.SSL_free, self._handle)
        self._input, self._output = (_ssl.BIO_new(_ssl.BIO_s_mem()) for _ in range(2))
        _ssl.SSL_set_bio(self._handle, self._input, self._output)
        _ssl.SSL_set_psk_client_callback(self._handle, self._give_key)

    def _drain(self, read, source):
        parts, buffer = [], ctypes.create_string_buffer(1 << 16)
        while (got := read(source, buffer, c_int(len(buffer)))) > 0:
            parts.append(ctypes.string_at(buffer, got))
        _ssl.ERR_clear_error()
        return b"".join(parts)

    def handshake(self, records=b""):
        """Returns the next flight."""
        _ssl.BIO_write(self._input, records, len(records))
        _ssl.SSL_connect(self._handle)
        return self._drain(_ssl.BIO_read, self._output)

    def terms(self):
        """The version, whether the agent proved the key, and the group of the key exchange."""
        group = _ssl.SSL_ctrl(self._handle, _NEGOTIATED_GROUP, 0, None)
        return (
            _ssl.SSL_get_version(self._handle),
            bool(_ssl.SSL_is_init_finished(self._handle) and _ssl.SSL_session_reused(self._handle)),
            "X25519" if group == _ssl.OBJ_sn2nid(b"X25519") else group,
        )

    def update_keys(self):
        """Both ends change their keys with their next records."""
        assert _ssl.SSL_key_update(self._handle, 1) == 1

    def encrypt(self, data):
        assert _ssl.SSL_write(self._handle, bytes(data), len(data)) == len(data)
        return self._drain(_ssl.BIO_read, self._output)

    def decrypt(self, records):
        _ssl.BIO_write(self._input, records, len(records))
        return self._drain(_ssl.SSL_read, self._handle)
