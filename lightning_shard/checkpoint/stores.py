"""Operations on one file of an fsspec store, where the back ends' own methods differ or fall short."""

from __future__ import annotations

import io
import math
import os
import posixpath
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from fsspec import AbstractFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from typing_extensions import Buffer

from lightning_shard.checkpoint.format import CheckpointError

_PART_BYTES = 128 << 20
_MOST_PARTS = 10_000  # S3's limit
_PARTS_AT_ONCE = 10  # the size of botocore's pool of connections


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Back ends also raise their clients' own classes, as for a refused connection."""
    try:
        yield
    except (OSError, CheckpointError):
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


class RangeReader(io.RawIOBase):
    """A file whose every read is one request for exactly those bytes. fsspec's own files would read ahead."""

    def __init__(self, store: AbstractFileSystem, path: str, size: int) -> None:
        self._store = store
        self._path = path
        self._size = size
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    @as_os_errors()
    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer)
        data = self._store.cat_file(self._path, start=self._position, end=self._position + len(target))
        data = data[: len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


def staged_path(path: str, token: str) -> str:
    """The name under which an ordinary file is uploaded, in a store that can rename it afterwards."""
    return f"{path}.{token}.partial"


def replace_file(
    store: AbstractFileSystem, path: str, staged: str, write: Callable[[AbstractFileSystem, str], None]
) -> None:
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


def start_copy(store: AbstractFileSystem, source: str, target: str, size: int) -> None:
    """Copy inside the store. Azure may return before the copy is done, and shows an empty file until it is."""
    if size > _PART_BYTES and _is_s3(store):
        _copy_in_parts(store, source, target, size)
    else:
        store.cp_file(source, target)


def _copy_in_parts(store: AbstractFileSystem, source: str, target: str, size: int) -> None:
    """s3fs would copy parts of 50 MiB one after another, and pass S3's limit on their count."""
    source_bucket, source_key, _ = store.split_path(source)
    bucket, key, _ = store.split_path(target)
    part_bytes = max(_PART_BYTES, math.ceil(size / _MOST_PARTS))
    created = store.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
    upload = {"Bucket": bucket, "Key": key, "UploadId": created["UploadId"]}

    def copy_part(start: int) -> dict[str, object]:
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
        abort_upload(store, Upload(target, created["UploadId"]))
        raise


@dataclass(frozen=True)
class Upload:
    """An S3 multipart upload that was neither completed nor aborted. Its parts are billed until it is."""

    path: str
    id: str


def unfinished_uploads(store: AbstractFileSystem, prefix: str) -> list[Upload]:
    """Those whose paths begin with `prefix`. The list is empty for other stores, and without the right to list them."""
    if not _is_s3(store):
        return []
    bucket, key, _ = store.split_path(prefix)
    uploads: list[Upload] = []
    next_page: dict[str, str] = {}
    with suppress(Exception):
        while True:
            page = store.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key, **next_page)
            uploads += [Upload(f"{bucket}/{entry['Key']}", entry["UploadId"]) for entry in page.get("Uploads", ())]
            if not page.get("IsTruncated"):
                break
            next_page = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
    return uploads


def abort_upload(store: AbstractFileSystem, upload: Upload) -> None:
    bucket, key, _ = store.split_path(upload.path)
    with suppress(Exception):  # another job may have aborted it, or the right to do so may be missing
        store.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload.id)


def _is_s3(store: AbstractFileSystem) -> bool:
    return hasattr(store, "call_s3")  # s3fs may not be installed
