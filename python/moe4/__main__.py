"""The moe4 command: `moe4`, or `python -m moe4`."""

import os
import signal
import sys
from typing import NoReturn

from moe4._errors import Error
from moe4._hub_command import COMMAND, with_folder

_BAD_INPUT = 2


def main() -> NoReturn:
    try:
        arguments = with_folder(sys.argv[1:])
    except Error as error:
        print(f"moe4: {error}", file=sys.stderr)
        sys.exit(_BAD_INPUT)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that a shell's loop stops too
        signal.raise_signal(signal.SIGINT)
    # Python ignores it, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(COMMAND, ["moe4", *arguments])


if __name__ == "__main__":
    main()
