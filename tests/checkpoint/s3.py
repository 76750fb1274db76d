"""A real S3 server (moto) on loopback, which logs its requests and refuses those that it is told to."""

import json
import logging
import os
import re
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from unittest import mock
from urllib.parse import unquote

import fsspec

from tests.ranks import CONTEXT

_KEY, _CONTROL = "from-the-options", "/_control"
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Refused by the test</Message></Error>"


def _serve(pipe):
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    s3, log, refused = create_backend_app("s3"), [], [None]

    def app(environ, respond):
        def body():
            return environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))

        if environ["PATH_INFO"] == _CONTROL:
            refused[0], answer = json.loads(body()), json.dumps(log).encode()
            log.clear()
            respond("200 OK", [("Content-Length", str(len(answer)))])
            return [answer]
        line = unquote(f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}")
        log.append((line, int(environ.get("CONTENT_LENGTH") or 0), environ.get("HTTP_RANGE")))
        if _KEY not in environ.get("HTTP_AUTHORIZATION", "") or (refused[0] and re.match(refused[0], line)):
            body()
            respond("403 Forbidden", [("Content-Length", str(len(_DENIED)))])
            return [_DENIED]
        return s3(environ, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    pipe.send(server.server_port)
    server.serve_forever()


@dataclass(frozen=True)
class Server:
    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "key": _KEY, "secret": "dummy", "default_block_size": 5 << 20}

    @property
    def store(self):
        store = fsspec.filesystem("s3", **self.options)
        store.invalidate_cache()
        return store

    def environment(self):
        """A client that was not given the options also comes to this server and to no other, and is refused."""
        keys = {"AWS_ACCESS_KEY_ID": "from-the-environment", "AWS_SECRET_ACCESS_KEY": "dummy"}
        places = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": self.endpoint, "no_proxy": "127.0.0.1"}
        return mock.patch.dict(os.environ, keys | places | {"AWS_DEFAULT_REGION": "us-east-1"})

    def call(self, function, *args, **kwargs):
        """For `ranks.run`. The function gets the server first."""
        with self.environment():
            return function(self, *args, **kwargs)

    def new_folder(self):
        self.store.mkdir(bucket := uuid.uuid4().hex)
        return f"s3://{bucket}/run"

    def refuse(self, pattern=None):
        """Refuse requests such as "PUT /bucket/key?query" from now on. Returns the log since the last call.

        Each entry has that line, the bytes that were sent, and the range that was asked for.
        """
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", _CONTROL, json.dumps(pattern))
        log = json.loads(connection.getresponse().read())
        connection.close()
        return log

    def requests(self):
        return self.refuse(None)

    def names(self, folder):
        """Of all objects below it."""
        prefix = folder.removeprefix("s3://") + "/"
        return sorted(path.removeprefix(prefix) for path in self.store.find(folder))


@contextmanager
def running():
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_serve, args=[theirs], daemon=True)
    process.start()
    theirs.close()
    try:
        server = Server(ours.recv())
        with server.environment():
            yield server
    finally:
        process.kill()
        process.join()
