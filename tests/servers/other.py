"""Servers for the other fsspec stores: SFTP, FTP, HTTP, and emulators of GCS and Azure."""

import asyncio
import base64
import gzip
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self

from tests.servers.install import UnavailableError
from tests.servers.processes import HOST, Processes, free_ports

USER, PASSWORD = "tester", "open-sesame"


def self_signed(folder: Path) -> Path:
    """A file with a certificate for loopback, and its key."""
    make = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:{HOST}"
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    certificate.write_text(key.read_text() + certificate.read_text())
    return certificate


def with_tls(server: ThreadingHTTPServer, certificate: Path) -> str:
    """Have a server that has not started speak TLS, and give its `host:port`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    return f"{HOST}:{server.server_port}"


@contextmanager
def sftp_server(root: Path, renames_over: bool = True) -> Iterator[str]:
    """The URL, with its login, at which `root` is served."""
    import asyncssh

    class Logins(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == (USER, PASSWORD)

    class Files(asyncssh.SFTPServer):
        def __init__(self, channel):
            super().__init__(channel, chroot=os.fsencode(root))

        def posix_rename(self, old, new):
            if not renames_over:
                raise asyncssh.SFTPOpUnsupported("Operation unsupported")
            super().posix_rename(old, new)

    async def listen():
        key = asyncssh.generate_private_key("ssh-ed25519")
        return await asyncssh.create_server(
            Logins, HOST, 0, server_host_keys=[key], sftp_factory=Files, gss_host=None
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"sftp://{USER}:{PASSWORD}@{HOST}:{server.get_port()}"
    finally:
        loop.call_soon_threadsafe(server.close)


@contextmanager
def ftp_server(root: Path, modern: bool = True, rights: str = "elradfmw") -> Iterator[str]:
    """Unless it is `modern`, it has no MLSD, as vsftpd, and renames over no file, as IIS."""
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()
        auth_failed_timeout = 0.001
        proto_cmds = {  # noqa: RUF012
            name: rule
            for name, rule in FTPHandler.proto_cmds.items()
            if modern or "MLS" not in name
        }

        def ftp_RNTO(self, path):
            if not modern and os.path.exists(path):
                return self.respond("550 Cannot create a file when that file already exists.")
            return super().ftp_RNTO(path)

        def ftp_CWD(self, path):  # the library's own moves the whole process
            if not os.path.isdir(path):
                return self.respond("550 No such directory.")
            self.fs.cwd = self.fs.fs2ftp(path)
            return self.respond("250 Done.")

    Handler.authorizer.add_user(USER, PASSWORD, str(root), perm=rights)
    server, stopped = FTPServer((HOST, 0), Handler, ioloop=IOLoop()), threading.Event()

    def serve():
        while not stopped.is_set():
            server.ioloop.loop(0.05, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve, daemon=True)).start()
    try:
        yield f"ftp://{USER}:{PASSWORD}@{HOST}:{server.address[1]}"
    finally:
        stopped.set()
        thread.join()


@contextmanager
def ftps_login(certificate: Path, implicit: bool) -> Iterator[tuple[str, list[str]]]:
    """The URL of a server that takes one login over TLS, and the commands that it then hears."""
    context, heard = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(certificate)

    def serve():
        with suppress(OSError), listener.accept()[0] as plain:
            if not implicit:
                plain.sendall(b"220 Hello.\r\n")
                plain.recv(100)
                plain.sendall(b"234 Go on.\r\n")
            with context.wrap_socket(plain, server_side=True) as secure:
                secure.sendall(b"220 Hello.\r\n" * implicit)
                for line in secure.makefile():
                    heard.append(line.strip())
                    secure.sendall(b"331 And?\r\n" if line.startswith("USER") else b"200 Ok.\r\n")

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"ftp://{USER}:{PASSWORD}@{HOST}:{listener.getsockname()[1]}", heard


class WebServer(ThreadingHTTPServer):
    """Serves `files` in one `style`: ranges, whole, chunked or gzipped.

    `faults` spoil the next requests: each is a status to answer, "cut", or None for no fault.
    """

    request_queue_size = 128

    def __init__(self, style: str) -> None:
        super().__init__((HOST, 0), _Web)
        self.style = style
        self.url = f"http://{HOST}:{self.server_port}"
        self.files: dict[str, bytes] = {}
        self.faults: list[int | str | None] = []
        self.requests: list[tuple[str, dict[str, str]]] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments: object) -> None:
        """A client that wanted only the headers hangs up."""


class _Web(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: WebServer

    def do_GET(self) -> None:
        server, path = self.server, self.path.partition("?")[0]
        server.requests.append((self.path, dict(self.headers)))
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            return self._send(fault, {}, b"")
        if path.endswith("/"):
            return self._send(200, {"Content-Type": "text/html"}, b"<a href='a'>a</a>")
        if any(name.startswith(f"{path}/") for name in server.files):
            return self._send(301, {"Location": f"{path}/"}, b"")
        if (data := server.files.get(path)) is None:
            return self._send(404, {}, b"")
        status, headers = 200, {} if server.style == "chunked" else {"ETag": f'"{hash(data)}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if server.style == "ranges" and span:
            first, last = int(span[1]), min(int(span[2]), len(data) - 1)
            if first > last:
                return self._send(416, {"Content-Range": f"bytes */{len(data)}"}, b"")
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        elif server.style == "chunked":
            headers["Transfer-Encoding"] = "chunked"
            data = (b"%x\r\n%s\r\n" % (len(data), data) if data else b"") + b"0\r\n\r\n"
        elif server.style == "gzipped":
            headers["Content-Encoding"] = "gzip"
            data = data if path.endswith(".gz") else gzip.compress(data, 1)
        return self._send(status, headers, data, fault == "cut")

    def _send(self, status: int, headers: dict[str, str], data: bytes, cut: bool = False) -> None:
        self.send_response_only(status)
        if "Transfer-Encoding" not in headers:
            headers["Content-Length"] = str(len(data))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = cut
        self.wfile.write(data[: len(data) // 2] if cut else data)


@contextmanager
def gcs_server() -> Iterator[dict[str, str]]:
    """gcsfs's options for an emulator that has the bucket `bucket`."""
    with Processes("gcs") as emulator:
        (port,) = free_ports(1)
        flags = (f"--host={HOST}", f"--port={port}", "--in-memory", "--default-bucket=bucket")
        emulator.start(sys.executable, "-m", "gcp_storage_emulator", "start", *flags)
        emulator.wait_until(lambda: _listens(port))
        yield {"endpoint_url": f"http://{HOST}:{port}", "token": "anon", "project": "test"}


@contextmanager
def azure_server() -> Iterator[dict[str, str]]:
    """adlfs's options for Azurite, with no container yet."""
    if not (program := shutil.which("azurite-blob")):
        raise UnavailableError("azurite-blob is not on PATH; npm has it, as azurite")
    with Processes("azure") as emulator:
        (port,), key = free_ports(1), base64.b64encode(PASSWORD.encode()).decode()
        emulator.environment = os.environ | {"AZURITE_ACCOUNTS": f"{USER}:{key}"}
        flags = ("--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent")
        emulator.start(program, "--blobHost", HOST, "--blobPort", port, *flags)
        emulator.wait_until(lambda: _listens(port))
        yield {
            "connection_string": f"DefaultEndpointsProtocol=http;AccountName={USER};"
            f"AccountKey={key};BlobEndpoint=http://{HOST}:{port}/{USER};"
        }


def _listens(port: int) -> bool:
    socket.create_connection((HOST, port), timeout=2).close()
    return True
