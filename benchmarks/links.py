"""A stand-in for one host's network link: a loopback proxy with a cap on its bandwidth."""

import socket
import socketserver
import threading
import time
from contextlib import suppress

_STEP = 1 << 18
_BURST_SECONDS = 0.05  # makes up for sleeps that last too long


class Link(socketserver.ThreadingTCPServer):
    """Stands at `url` for `upstream`. All its connections share `rate` bytes a second each way."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, upstream, rate):
        super().__init__(("127.0.0.1", 0), _Relay)
        host, _, port = upstream.partition("://")[2].rpartition(":")
        self.upstream = host, int(port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.up, self.down = _Lane(rate), _Lane(rate)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Lane:
    def __init__(self, rate):
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def carry(self, source, target):
        buffer = memoryview(bytearray(_STEP))
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while count := source.recv_into(buffer):
                with self._lock:
                    start = max(self._free_at, time.monotonic() - _BURST_SECONDS)
                    due = self._free_at = start + count / self._rate
                time.sleep(max(due - time.monotonic(), 0))
                target.sendall(buffer[:count])
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.upstream) as upstream:
            sending = threading.Thread(
                target=self.server.up.carry, args=(self.request, upstream), daemon=True
            )
            sending.start()
            self.server.down.carry(upstream, self.request)
            sending.join()
