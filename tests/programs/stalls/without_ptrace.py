"""Runs a command as most containers would: the calls by which py-spy reads another process fail."""

import ctypes
import os
import struct
import sys

denied = {"x86_64": (101, 310), "aarch64": (117, 270)}[os.uname().machine]
rules = [(0x20, 0, 0, 0), (0x15, 2, 0, denied[0]), (0x15, 1, 0, denied[1])]
rules += [(6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50001)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc, long = ctypes.CDLL(None), ctypes.c_long
assert libc.prctl(38, long(1), long(0), long(0), long(0)) == 0
assert libc.prctl(22, long(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
