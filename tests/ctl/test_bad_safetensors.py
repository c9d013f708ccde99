"""Files that are cut short, or whose headers lie."""

import json
import os
import struct

import pytest

from tests.ctl.support import listing, names, output, refusal
from tests.harness import GIB, MIB

HEADER_LIMIT = 32 * MIB
CAPPED = ["prlimit", f"--as={512 * MIB}"]


def file(header, data_bytes=0):
    if not isinstance(header, bytes):
        header = json.dumps(header).encode()
    return struct.pack("<Q", len(header)) + header + bytes(data_bytes)


def entry(begin=0, end=4, **fields):
    return {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end], **fields}


def one(**fields):
    return file({"w": entry(**fields)}, 4)


def filled(start, unit, end):
    """The largest header that is read."""
    return file(start + unit * ((HEADER_LIMIT - len(start + end)) // len(unit)) + end)


def numbered(start, unit, count):
    return file(start + b"".join(unit % i for i in range(count)))


W = json.dumps(entry()).encode()
EMPTY = b'"%x":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},'
DEEP = EMPTY.replace(b"[0]", b"[0" + b",1" * 63 + b"]")
BAD = {
    "empty_file": (b"", "truncated"),
    "half_a_length": (b"\x02\0\0", "truncated"),
    "half_a_header": (one()[:20], "truncated"),
    "half_the_data": (one()[:-1], "its tensors take 4 bytes, and it has 3"),
    "largest_length": (b"\xff" * 8 + b"{}", "claims 18446744073709551615 bytes"),
    "text_file": (b"version 1 of something else", "another format"),
    "empty_header": (file(b""), "not JSON"),
    "unclosed_header": (file(b'{"w":'), "not JSON"),
    "text_after_header": (file(b"{} x"), "not JSON"),
    "nul_after_header": (file(b"{}\0x"), "NUL"),
    "list_for_header": (file([]), "not a JSON object"),
    "bad_utf8": (file(b'{"\xff":' + W + b"}", 4), "UTF-8"),
    "lone_surrogate": (file({"\ud800": entry()}, 4), "surrogate"),
    "line_end_in_name": (file(b'{"a\\"\n":' + W + b"}", 4), "control character"),
    "nul_in_name": (file({"a\0b": entry()}, 4), "NUL"),
    "duplicate_name": (file(b'{"w":%s,"\\u0077":%s}' % (W, W), 4), '"w" appears twice'),
    "duplicate_field": (file(b'{"w":{"shape":[],"shape":[]}}'), "shape twice"),
    "duplicate_metadata": (file(b'{"__metadata__":{},"__metadata__":{}}'), "twice"),
    "duplicate_key": (file(b'{"__metadata__":{"k":"","k":""}}'), '"k" appears twice'),
    "number_in_metadata": (file({"__metadata__": {"k": 1}}), '"k" is not text'),
    "object_in_metadata": (file({"__metadata__": {"k": {}}}), '"k" is not text'),
    "list_for_metadata": (file({"__metadata__": []}), "__metadata__ is not an object"),
    "text_for_tensor": (file({"\x1b[2J": "x"}), '"\\x1b[2J" is not an object'),
    "missing_field": (file({"w": {"dtype": "U8", "shape": []}}), "no data_offsets"),
    "number_for_dtype": (one(dtype=8), "dtype of"),
    "unknown_dtype": (one(dtype="F128"), '"F128", which has no counterpart'),
    "six_bit_dtype": (one(dtype="F6_E2M3"), "no counterpart"),
    "odd_four_bit_rows": (one(dtype="F4", shape=[8, 1]), "not even"),
    "negative_length": (one(shape=[-4]), "shape of"),
    "fractional_length": (one(shape=[4.0]), "shape of"),
    "length_of_65_bits": (one(shape=[2**64 + 4]), "shape of"),
    "nested_shape": (one(shape=[[4]]), "shape of"),
    "rank_65": (one(shape=[4] + [1] * 64), "more than 64 dimensions"),
    "shape_wraps_to_fit": (one(shape=[2**62 + 1, 4]), "overflows"),
    "empty_shape_overflows": (file({"w": entry(0, 0, shape=[0, 2**40, 2**40])}), "overflows"),
    "shape_too_large": (one(shape=[5]), "5 bytes, but data_offsets [0, 4]"),
    "one_offset": (one(data_offsets=[4]), "not two"),
    "three_offsets": (one(data_offsets=[0, 4, 4]), "not two"),
    "offsets_wrap_to_fit": (one(data_offsets=[2**64 - 4, 0]), "data_offsets"),
    "tensor_of_a_petabyte": (file({"w": entry(0, 2**50)}, 4), "truncated"),
    "overlap": (file({"a": entry(0, 4), "b": entry(3, 8)}, 8), '"a" and "b" overlap'),
    "same_bytes_twice": (file({"a": entry(), "b": entry()}, 4), "overlap"),
    "gap": (file({"a": entry(0, 4), "b": entry(6, 8)}, 8), 'gap of 2 bytes before tensor "b"'),
    "gap_at_the_start": (file({"w": entry(4, 8)}, 8), "gap of 4 bytes"),
    "bytes_left_over": (one() + b"xyz", "last 3 bytes"),
    "deep_lists": (lambda: filled(b"", b"[", b""), "not a JSON object"),
    "deep_unknown_field": (lambda: filled(b'{"w":', b'{"x":', b""), "too deeply"),
    "endless_shape": (lambda: filled(b'{"w":{"shape":[', b"1,", b""), "64 dimensions"),
    "endless_name": (lambda: filled(b'{"', b"n", b""), "not JSON"),
    "endless_number": (lambda: filled(b'{"w":', b"9", b"}"), "overflow"),
    "endless_line_ends": (lambda: filled(b"{", b"\n", b"x"), "not JSON"),
    "endless_tensors": (lambda: numbered(b"{", EMPTY, 500_001), "more than 500000"),
    "endless_deep_tensors": (lambda: numbered(b"{", DEEP, 180_000), "not JSON"),
    "endless_keys": (lambda: numbered(b'{"__metadata__":{', b'"%x":"",', 2**21), "500000"),
}


def check_refused(daemon, path, reason):
    message = refusal("push", path, "bad", prefix=CAPPED)
    assert reason in message.replace(str(path), "")
    assert str(path) in message
    assert len(message) < 1000
    assert (names(daemon), listing(daemon, "banks")[0]["peak_bytes"]) == ([], 0)
    path.unlink()


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused_with_the_reason_before_any_lease(daemon, tmp_path, case):
    content, reason = BAD[case]
    path = tmp_path / "bad.safetensors"
    path.write_bytes(content() if callable(content) else content)
    check_refused(daemon, path, reason)


@pytest.mark.parametrize("length", [HEADER_LIMIT + 1, 4 * GIB])
def test_a_huge_header_is_not_read(daemon, tmp_path, length):
    path = tmp_path / "bad.safetensors"
    path.write_bytes(struct.pack("<Q", length))
    os.truncate(path, 8 + length)
    check_refused(daemon, path, "over the limit of 32.0 MiB")


@pytest.mark.parametrize(
    "header",
    [
        {"__metadata__": None, "w": entry()},
        {"w": {"note": {"shape": [None, -1.5, True, {}]}, "flag": None, **entry()}},
        b" " + json.dumps({"w": entry()}, indent="\t").encode() + b"\r\n",
    ],
    ids=["null_metadata", "unknown_fields", "white_space"],
)
def test_what_the_format_leaves_open_is_accepted(daemon, tmp_path, header):
    (tmp_path / "odd.safetensors").write_bytes(file(header, 4))
    assert "1 tensor, 4 B" in output("push", tmp_path / "odd.safetensors", "odd")
    assert names(daemon) == ["odd"]
