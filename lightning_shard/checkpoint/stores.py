"""Copying and replacing one file in an fsspec store, where the back ends' own methods differ or fall short."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.dirfs import DirFileSystem

_PART_BYTES = 128 << 20
_MOST_PARTS = 10_000  # S3's limit
_PARTS_AT_ONCE = 10  # the size of botocore's pool of connections


def replace_file(store: Any, path: str, staged: str, write: Callable[[Any, str], None]) -> None:
    """Replace `path` in one step by what `write(store, name)` writes. A store that can rename writes `staged` first."""
    if isinstance(store, DirFileSystem):  # its `mv` is that of the store which it wraps
        inner_path = posixpath.join(store.path, path.lstrip("/"))
        inner_staged = posixpath.join(store.path, staged.lstrip("/"))
        replace_file(store.fs, inner_path, inner_staged, write)
        return
    if type(store).mv is AbstractFileSystem.mv:  # it cannot rename, so it is an object store, whose puts are atomic
        write(store, path)
        return
    rename = getattr(store, "mv_file", store.mv)  # gcsfs's `mv` reads its source as a glob
    store.makedirs(posixpath.dirname(path), exist_ok=True)
    try:
        write(store, staged)
        rename(staged, path)
    except BaseException:
        with suppress(Exception):
            store.rm_file(staged)
        raise


def start_copy(store: Any, source: str, target: str, size: int) -> None:
    """Copy inside the store. Azure may return before the copy is done, and shows an empty file until it is."""
    if size > _PART_BYTES and hasattr(store, "call_s3"):
        _copy_in_parts(store, source, target, size)
    else:
        store.cp_file(source, target)


def _copy_in_parts(store: Any, source: str, target: str, size: int) -> None:
    """s3fs would copy parts of 50 MiB one after another, and pass S3's limit on their count."""
    source_bucket, source_key, _ = store.split_path(source)
    bucket, key, _ = store.split_path(target)
    part_bytes = max(_PART_BYTES, math.ceil(size / _MOST_PARTS))
    created = store.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
    upload = {"Bucket": bucket, "Key": key, "UploadId": created["UploadId"]}

    def copy_part(start: int) -> dict[str, Any]:
        number = start // part_bytes + 1
        last = min(start + part_bytes, size) - 1
        answer = store.call_s3(
            "upload_part_copy",
            PartNumber=number,
            CopySource={"Bucket": source_bucket, "Key": source_key},
            CopySourceRange=f"bytes={start}-{last}",
            **upload,
        )
        return {"PartNumber": number, "ETag": answer["CopyPartResult"]["ETag"]}

    try:
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
            parts = list(threads.map(copy_part, range(0, size, part_bytes)))
        store.call_s3("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
    except BaseException:
        with suppress(Exception):  # the parts are billed, although no listing shows them
            store.call_s3("abort_multipart_upload", **upload)
        raise
