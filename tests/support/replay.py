"""Runs the CPU backend's kernels in another process: under AddressSanitizer, or under qemu."""

import ctypes
import functools
import struct
import subprocess
from bisect import bisect

import torch

from mlflow_stoker.backends.cpu import arguments
from mlflow_stoker.backends.cpu.structs import MOST_BIASES

THREADS = 3  # as in replay.c


class Replayed:
    """Takes the place of `library.Kernels`. It sends a call with all the memory that it names."""

    def __init__(self, command, instruction_set, monkeypatch):
        self.instruction_set = instruction_set
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([*command, instruction_set], stdin=pipe, stdout=pipe)
        self._owners = {}  # by address: a size, and the object, so that the address is not reused
        data_ptr, kept = torch.Tensor.data_ptr, arguments.Spans.kept

        def note_tensor(tensor):
            storage = tensor.untyped_storage()
            self._owners[storage.data_ptr()] = storage.nbytes(), storage
            return data_ptr(tensor)

        def note_array(spans, integers):
            if address := kept(spans, integers):
                self._owners[address] = 8 * len(spans._arrays[-1]), spans
            return address

        monkeypatch.setattr("mlflow_stoker.graph.program.usable_threads", lambda: THREADS)
        monkeypatch.setattr(torch.Tensor, "data_ptr", note_tensor)
        monkeypatch.setattr(arguments.Spans, "kept", note_array)

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def run(self, name, call, *, threads=0):
        self._regions, self._links, self._starts = {}, [], sorted(self._owners)
        self._follow_array(ctypes.pointer(call), 1)
        request = [name.encode().ljust(32, b"\0"), struct.pack("q", len(self._regions))]
        for address, size in self._regions:
            request += [struct.pack("q", size), ctypes.string_at(address, size)]
        request.append(struct.pack("q", len(self._links)))
        request += [struct.pack("4q", *link) for link in self._links]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        for address, size in self._regions:
            reply = self.process.stdout.read(size)
            assert len(reply) == size, "the kernel crashed"
            if address in self._owners:  # and so is not a struct, whose pointers were rewritten
                ctypes.memmove(address, reply, size)

    def _region(self, address, size):
        return self._regions.setdefault((address, size), len(self._regions))

    def _follow_array(self, pointer, count):
        """Of structs. Returns its region."""
        size = ctypes.sizeof(pointer.contents)
        region = self._region(ctypes.addressof(pointer.contents), count * size)
        for index in range(count):
            self._follow(pointer[index], type(pointer.contents), (region, index * size))
        return region

    def _follow(self, value, kind, place, count=1):
        """`value` is at `place`, which is a region and an offset."""
        region, offset = place
        if issubclass(kind, ctypes.Structure):
            for name, own in _with_pointers(kind):
                at = region, offset + getattr(kind, name).offset
                self._follow(getattr(value, name), own, at, _length_of(value, name))
        elif issubclass(kind, ctypes.Array):
            for index, each in enumerate(value):
                at = region, offset + index * ctypes.sizeof(kind._type_)
                self._follow(each, kind._type_, at)
        elif kind is ctypes.c_void_p and value:
            start = self._starts[bisect(self._starts, value) - 1]
            size = self._owners[start][0]
            assert start <= value <= start + size, "a pointer to memory that nothing owns"
            self._links.append((*place, self._region(start, size), value - start))
        elif value:
            self._links.append((*place, self._follow_array(value, count), 0))


def _length_of(own, name):
    """How many structs a field points to."""
    if name in ("nodes", "matrices", "gates"):
        return own.count
    return MOST_BIASES if name == "biases" else 1


@functools.cache
def _with_pointers(kind):
    """The fields of a struct that hold a pointer."""

    def has_pointer(own):
        if issubclass(own, ctypes.Structure):
            return bool(_with_pointers(own))
        if issubclass(own, ctypes.Array):
            return has_pointer(own._type_)
        return own is ctypes.c_void_p or hasattr(own, "contents")

    return [(name, own) for name, own in kind._fields_ if has_pointer(own)]
