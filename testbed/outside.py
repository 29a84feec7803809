"""Stand-ins on loopback for what a deployment reaches outside itself, which a test can take down."""

import contextlib
import hashlib
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


class Relay:
    """Passes connections on to a port. During an outage it drops them, hangs, or answers with a status."""

    def __init__(self, port):
        self.outage, relay = None, self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as behind:
                    threading.Thread(target=_pass_on, args=(behind, self.request), daemon=True).start()
                    while (data := self.request.recv(2**16)) and not relay.outage:
                        behind.sendall(data)
                    while relay.outage == "hanging" and self.request.recv(2**16):  # until the client gives up
                        pass
                    if isinstance(relay.outage, int):
                        head = f"HTTP/1.1 {relay.outage} Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                        self.request.sendall(head.encode())
                    behind.shutdown(socket.SHUT_RDWR)

        self.server = _serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
        self.url = f"http://127.0.0.1:{self.server.server_address[1]}"

    @contextlib.contextmanager
    def down(self, how="dropped"):
        self.outage = how
        try:
            yield
        finally:
            self.outage = None


def _pass_on(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def hub(name, folder):
    """A model hub that has one model, behind a relay."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            found = self.path.startswith(f"/{name}/resolve/") and file.is_file()
            data = file.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            headers = {"ETag": hashlib.sha256(data).hexdigest()} if found else {"X-Error-Code": "EntryNotFound"}
            for key, value in (headers | {"X-Repo-Commit": "0" * 40, "Content-Length": len(data)}).items():
                self.send_header(key, value)
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    return Relay(_serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)).server_address[1])
