"""The moe4 command: `moe4`, or `python -m moe4`."""

import os
import signal
import sys
from typing import NoReturn

from moe4._library import FOLDER


def main() -> NoReturn:
    # Python ignores it, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(FOLDER / "moe4", ["moe4", *sys.argv[1:]])


if __name__ == "__main__":
    main()
