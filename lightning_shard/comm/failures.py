"""Raising one rank's exception on all ranks.

The failed rank sends a header that says so. If the others reach a header exchange soon, they hear the message there
and the groups stay usable. Otherwise the connections are closed under them: see Note [Freeing blocked ranks].
"""

from __future__ import annotations

from contextlib import suppress
from datetime import timedelta

from lightning_shard.comm import objects
from lightning_shard.comm.headers import Contents
from lightning_shard.comm.link import Link, RankError
from lightning_shard.tensors.devices import takes_cpu_path

FAILED = "the other ranks to hear of a failure"  # the point in a failed rank's header
GRACE = timedelta(seconds=10)  # how long a failed rank usually waits for the others to reach a header exchange


class FailureReporter:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._reported: BaseException | None = None  # the last exception that all ranks already know of

    def explain_or_report(self, error: BaseException) -> None:
        """For the error that ends a run. If it only follows from another rank's failure, it is given that cause."""
        link = self._link
        if link.mesh.size == 1 or self._is_known_to_all(error):
            return
        if link.is_lost_contact(error):
            cause = link.close("a collective of DDP or of the module")
            error.args = (f"{cause}\n{error}",)
        elif link.broken and not takes_cpu_path(link.mesh.device):
            # An aborted NCCL collective returns arbitrary values, which can lead to any error.
            cause = link.close("a collective")
            error.add_note(f"The connections between the ranks were closed. {cause}")
        else:
            self.report(error, GRACE)
        self._reported = error

    def report(self, error: BaseException, patience: timedelta) -> None:
        """Make the other ranks raise too. They have `patience` to reach a header exchange."""
        link = self._link
        if link.connections is None or link.broken or self._is_known_to_all(error):
            return
        self._reported = error
        message = f"Rank {link.mesh.rank} failed with {type(error).__name__}: {error}".removesuffix(": ")
        link.connections.post(message)
        if not link.is_mid_exchange:
            with suppress(RuntimeError):
                link.send_headers(link.headers, FAILED, 0, Contents(), patience)
                share_failures(link, message)
                return
        link.connections.close()

    def _is_known_to_all(self, error: BaseException) -> bool:
        return error is self._reported or isinstance(error, RankError)


def share_failures(link: Link, own_message: str | None) -> str:
    """A collective, after a header exchange in which a rank said that it failed. Returns the failed ranks' messages."""
    connections = link.connections
    assert connections is not None
    reports = objects.all_gather(link, FAILED, (own_message, connections.collectives))
    if len({collectives for _, collectives in reports}) > 1:
        connections.close()  # on NCCL a rank can get here while its device still waits in a collective
    else:
        connections.settle()
    return "\n".join(message for message, _ in reports if message)
