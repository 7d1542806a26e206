"""Replacing a file so that a crash or a full disk leaves its old or its new contents."""

import errno
import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: Path | str, data: bytes) -> None:
    """Write `data` to a hidden file beside `path`, and rename that file to `path`.

    As with `open`, symbolic links are followed, and an existing file keeps its permissions.

    Raises:
        OSError: `path` cannot be written. It is unchanged then.
    """
    target = Path(os.path.realpath(path))
    temp_path = target.with_name(f".mlkernels-{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with temp_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temp_path)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        if temp_path.exists():
            temp_path.unlink()
