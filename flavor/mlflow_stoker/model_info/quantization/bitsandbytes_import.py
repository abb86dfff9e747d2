"""Imports bitsandbytes quietly, and with no use of the network. It needs no transformers."""

import importlib
import logging
import sys
from types import ModuleType


def import_bitsandbytes() -> ModuleType:
    """With AVX-512 BF16, its import fetches a kernel from the Hub and runs it, if it can import
    `kernels`. A load must not need the network, and we have no use for that kernel."""
    if "bitsandbytes" in sys.modules:
        return importlib.import_module("bitsandbytes")
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), ModuleType("kernels")
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def _is_of_use(record: logging.LogRecord) -> bool:
    """bitsandbytes says the first at every multiplication whose input is not float16, and the
    second of the kernel that it is kept from fetching."""
    return not any(
        words in str(record.msg) for words in ("inputs will be cast", "gemm_4bit_forward")
    )


for _name in ("bitsandbytes.autograd._functions", "bitsandbytes.backends.cpu.ops"):
    logging.getLogger(_name).addFilter(_is_of_use)
