"""One call of NVRTC. Run as a script, it serves such calls for another process.

It imports only the standard library, so that such a process starts in milliseconds.
"""

import ctypes
import functools
import marshal
import sys
from collections.abc import Sequence

_library = functools.cache(ctypes.CDLL)


def compiled(
    path: str, source: str, options: Sequence[str], output: str
) -> tuple[str, bytes, bytes]:
    """By the library at `path`: the name of its error, if any; its log; and the `output`."""
    nvrtc, program = _library(path), ctypes.c_void_p()

    def fetch(part: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{part}")(program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
    try:
        words = (ctypes.c_char_p * len(options))(*(x.encode() for x in options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), words)
        log = fetch("ProgramLog").rstrip(b"\0")
        if status:
            nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
            return nvrtc.nvrtcGetErrorString(status).decode(), log, b""
        return "", log, fetch(output)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        marshal.dump(compiled(*marshal.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
