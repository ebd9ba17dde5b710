"""An exception for each moe4_status."""


class Error(Exception):
    """The base of moe4's exceptions. The message names the argument or file, and the cause."""


class ArgumentError(Error, ValueError):
    """An argument is wrong, or past a limit."""


class FileAccessError(Error, OSError):
    """A file cannot be opened, read or written."""


class FileContentError(Error, ValueError):
    """A file's content is damaged or contradicts itself."""


class UnsupportedError(Error):
    """Well formed, but not something that moe4 computes."""


class OutOfMemoryError(Error, MemoryError):
    """Out of host or device memory."""


class NoGpuError(Error, RuntimeError):
    """There is no usable GPU, or the library was built without CUDA."""


class GpuError(Error, RuntimeError):
    """A CUDA call failed."""


BY_STATUS: dict[int, type[Error]] = {
    1: ArgumentError,
    2: FileAccessError,
    3: FileContentError,
    4: UnsupportedError,
    5: OutOfMemoryError,
    6: NoGpuError,
    7: GpuError,
}
