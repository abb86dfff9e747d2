"""Runs the CPU backend's kernels in another process: under AddressSanitizer, or under qemu."""

import ctypes
import struct
import subprocess
from pathlib import Path

import torch

from mlflow_stoker.backends.cpu import arguments
from mlflow_stoker.backends.cpu.build import SOURCES, build

STRICT = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]


def build_replayer(folder, compiler="cc", machine=None, flags=()):
    library, program = folder / "libkernels.so", folder / "replay"
    build(library, compiler=compiler, machine=machine, flags=["-shared", *STRICT, *flags])
    source = Path(__file__).with_suffix(".c")
    command = [compiler, *STRICT, *flags, "-pthread", f"-I{SOURCES}", source, library]
    subprocess.run([*command, "-o", program], check=True)
    return program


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

        monkeypatch.setattr(torch.Tensor, "data_ptr", note_tensor)
        monkeypatch.setattr(arguments.Spans, "kept", note_array)

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def run(self, name, call, *, alone=False):
        regions, links = {ctypes.addressof(call): ctypes.sizeof(call)}, []
        self._follow(call, 0, 0, regions, links)
        request = [name.encode().ljust(32, b"\0"), struct.pack("q", len(regions))]
        for address, size in regions.items():
            request += [struct.pack("q", size), ctypes.string_at(address, size)]
        request += [struct.pack("q", len(links)), *(struct.pack("4q", *link) for link in links)]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        for address, size in regions.items():
            reply = self.process.stdout.read(size)
            assert len(reply) == size, "the kernel crashed"
            if address in self._owners:  # and so is not a struct, whose pointers were rewritten
                ctypes.memmove(address, reply, size)

    def _follow(self, own, region, base, regions, links):
        for name, kind in own._fields_:
            value, offset = getattr(own, name), base + getattr(type(own), name).offset
            if isinstance(value, ctypes.Structure):
                self._follow(value, region, offset, regions, links)
            elif kind is ctypes.c_void_p and value:
                start = max(a for a, (size, _) in self._owners.items() if a <= value < a + size)
                regions[start] = self._owners[start][0]
                links.append((region, offset, list(regions).index(start), value - start))
            elif hasattr(kind, "contents") and value:
                start = ctypes.addressof(value.contents)
                size = ctypes.sizeof(value.contents)
                count = own.count if name in ("matrices", "gates") else 1  # these are arrays
                regions[start] = count * size
                links.append((region, offset, list(regions).index(start), 0))
                for index in range(count):
                    target = list(regions).index(start)
                    self._follow(value[index], target, index * size, regions, links)
