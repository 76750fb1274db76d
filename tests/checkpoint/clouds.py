"""In-memory stores with the habits of adlfs and gcsfs."""

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.memory import MemoryFileSystem


class _InMemory(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix(f"{cls.protocol}://"))


class Azure(_InMemory):
    """It needs an account. A copy shows as an empty file until its size has been asked for `delay` times."""

    protocol = "mock-az"

    def __init__(self, account_name=None, delay=0):
        if account_name is None:
            raise ValueError("Must provide either a connection_string or account_name with credentials")
        super().__init__()
        self.delay, self.pending = delay, {}

    def cp_file(self, source, target, **options):
        self.pending[target] = self.cat_file(source), self.delay
        self.pipe_file(target, b"")

    def info(self, path, **options):
        if path in self.pending:
            data, delay = self.pending.pop(path)
            if delay:
                self.pending[path] = data, delay - 1
            else:
                self.pipe_file(path, data)
        return super().info(path, **options)


class Google(_InMemory):
    """It has an `mv` of its own, which reads its source as a glob."""

    protocol = "mock-gs"

    def mv(self, source, target, **options):
        AbstractFileSystem.mv(self, source, target, **options)

    def mv_file(self, source, target):
        self.cp_file(source, target)
        self.rm_file(source)


for kind in (Azure, Google):
    fsspec.register_implementation(kind.protocol, kind)
