"""Finding damage in a file from `torch.save`, which has a CRC-32 for each tensor that `torch.load` never checks."""

from __future__ import annotations

import zipfile
from pathlib import Path

from lightning_shard.checkpoint.format import CheckpointError
from lightning_shard.comm.mesh import Mesh

_READ_BYTES = 1 << 20


def check_zip_checksums(file: Path, name: str, mesh: Mesh) -> None:
    """Read this rank's share of the archive's members. `name` is the file's path or URL, for the error."""
    try:
        with zipfile.ZipFile(file) as archive:
            # After `torch.serialization.set_crc32_options(False)`, torch writes 0 in place of each checksum.
            members = [member for member in archive.infolist() if member.CRC]
            members.sort(key=lambda member: member.file_size)  # so that the ranks get about as many bytes each
            for member in members[mesh.rank :: mesh.size]:
                with archive.open(member) as stream:
                    while stream.read(_READ_BYTES):  # zipfile compares the checksum at the member's end
                        pass
    except zipfile.BadZipFile as error:
        raise CheckpointError(f"The checkpoint file {name} is damaged: {error}") from error
