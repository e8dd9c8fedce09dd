"""Finds the Python processes of a rank that make no offer, such as one that a shell script has started.

The agent opens their memory itself. Where Yama allows that only to a process's ancestors, as on Ubuntu and in
most containers, it still may, though a py-spy that it started may not.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Collection, Mapping

import psutil

from dlaunch.launcher.child import system
from dlaunch.launcher.sampling import cpython
from dlaunch.launcher.sampling.offers import Offer, Offers

_HEADER = struct.Struct("16xH22xQ12xH")  # the file's type; where its sections are listed, and how many
_SECTION = struct.Struct("4xI16xQQI20x")  # its type, offset and size, and the section that it links to
_SYMBOL = struct.Struct("I2xHQ8x")  # its name, its section and its address
_AT_FIXED_ADDRESS, _DYNAMIC_SYMBOLS = 2, 11


def families(pids: Collection[int]) -> dict[int, list[psutil.Process]]:
    """Each process, then its descendants, the nearest first. From one pass over the process table."""
    children: dict[int, list[psutil.Process]] = {}
    found = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            children.setdefault(process.ppid(), []).append(process)
            if pid in pids:
                found[pid] = [process]
    for family in found.values():
        for member in family:
            family.extend(children.pop(member.pid, ()))
    return found


def complete(ranks: Mapping[int, Offers]) -> None:
    """Adds what it finds to the offers of each rank, which is given by its pid."""
    for pid, family in families(ranks).items() if system.IS_LINUX else ():
        offers = ranks[pid]
        known = {offer.pid: offer for offer in offers.by_place.values()}
        for member in family:
            offer, command = known.get(member.pid), system.command_line(member.pid)
            # One that was found between its vfork and its exec would go on showing its parent's memory.
            if offer and offer.command in (None, command) and cpython.is_there(offer):
                continue
            try:
                if found := find(member.pid):
                    found.command = command
                    offers.add(found)
                elif offer and offer.command is not None:  # it has become another program
                    offers.remove(offer)
            except PermissionError:
                offers.was_denied = True
            except (OSError, LookupError, ValueError, struct.error):  # it has ended, or is an odd program
                continue


def find(pid: int) -> Offer | None:
    """None unless it is a Python that we know, and has begun to run."""
    program, symbols = os.readlink(f"/proc/{pid}/exe"), dict[bytes, int]()
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        lines = [line for line in maps if program in line or "/libpython" in line]
    for span, _, offset, _, _, file in (line.rstrip("\n").split(maxsplit=5) for line in lines):
        if not int(offset, 16):
            path = f"/proc/{pid}/exe" if file == program else f"/proc/{pid}/root{file}"
            symbols = _python_symbols(path, int(span.partition("-")[0], 16)) | symbols
    if not symbols:
        return None
    offer = Offer(os.open(f"/proc/{pid}/mem", os.O_RDONLY), pid)
    return offer if cpython.locate(offer, symbols) else None


def _python_symbols(path: str, loaded_at: int) -> dict[bytes, int]:
    """The addresses of what a 64-bit ELF file exports, if it holds CPython."""
    with open(path, "rb") as file:

        def read(offset: int, size: int) -> bytes:
            return os.pread(file.fileno(), size, offset)

        if read(0, 5) != b"\x7fELF\x02":
            return {}
        kind, listed_at, count = _HEADER.unpack(read(0, _HEADER.size))
        sections = list(_SECTION.iter_unpack(read(listed_at, count * _SECTION.size)))
        base = 0 if kind == _AT_FIXED_ADDRESS else loaded_at
        for section_type, offset, size, link in sections:
            if section_type == _DYNAMIC_SYMBOLS and b"PyCode_Type" in (names := read(*sections[link][1:3])):
                return {
                    names[name : names.index(0, name)]: base + address
                    for name, section, address in _SYMBOL.iter_unpack(read(offset, size))
                    if section
                }
    return {}
