"""Hashing a data set's files, with the work divided between the ranks."""

import hashlib
from collections.abc import Sequence

from mlkernels.recipes import distributed
from mlkernels.recipes.data.files import hash_file


def hash_files(paths: Sequence[str]) -> bytes:
    """Return one digest of the contents of `paths`, in order. Every rank must call this.

    Each rank reads one shard: a rank that waited for another to read them all would time out.
    """
    digests = b"".join(hash_file(paths[index]) for index in distributed.get_shard(len(paths)))
    return hashlib.sha256(b"".join(distributed.all_gather(digests))).digest()
