"""A real S3-compatible server (MinIO) on loopback, behind a relay that can cut or hold its connections."""

import contextlib
import os
import socket
import subprocess
import threading
import time

KEY = "maskwright-test"


class Relay:
    """Passes connections on to a port. `on_upload` sees each piece that a client sends; if it returns true, it cuts."""

    def __init__(self, port):
        self.on_upload = lambda piece: False
        self._target = port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._server.accept()
                server = socket.create_connection(("127.0.0.1", self._target))
                for arguments in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._copy, args=arguments, daemon=True).start()

    def _copy(self, source, sink, is_upload):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while (piece := source.recv(1 << 16)) and not (is_upload and self.on_upload(piece)):
                sink.sendall(piece)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()


def variables(port):
    """The environment in which a client reaches this server, and looks for nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def serving(program, folder):
    """Yields the server's port, and a client that has made the bucket `bucket`."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": KEY, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    command = [
        program,
        "server",
        "--quiet",
        "--address",
        f"127.0.0.1:{port}",
        "--certs-dir",
        folder / "certs",
        folder / "data",
    ]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        client = s3fs.S3FileSystem(
            key=KEY, secret=KEY, endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False
        )
        for tries_left in reversed(range(50)):
            try:
                client.mkdir("bucket")
                break
            except Exception:
                if not tries_left:
                    raise
                time.sleep(0.2)
        yield port, client
    finally:
        server.kill()
        server.wait()
