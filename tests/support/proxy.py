"""An HTTP proxy on loopback that records what passes, and fails when it is told to."""

import http.client
import http.server
import threading
from contextlib import contextmanager
from dataclasses import dataclass

FAULTS = ("503", "dropped", "answer lost", "answer cut")
"""With the last two, the server has carried the request out, although the client does not learn that."""


@dataclass
class Request:
    method: str
    path: str
    answered_bytes: int = 0


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self.server.requests.append(request := Request(self.command, self.path))
            fault = self.server.fault(request)
        self.close_connection = bool(fault)
        if fault == "dropped":
            return
        if fault == "503":
            return self.send_error(503)
        upstream = http.client.HTTPConnection(self.server.upstream, timeout=60)
        upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        answer = upstream.getresponse()
        data = answer.read()
        upstream.close()
        request.answered_bytes = len(data)
        if fault == "answer lost" or (fault and not data):
            return
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name != "Connection":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        """Print nothing. The server keeps the requests in `requests`."""


@contextmanager
def proxy_for(endpoint):
    """Set its `fault` to a function from a request to one of `FAULTS`, or to None."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.upstream, server.endpoint = endpoint.removeprefix("http://"), f"http://127.0.0.1:{server.server_port}"
        server.requests, server.fault, server.lock = [], lambda request: None, threading.Lock()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
