"""Stands for an email provider: `python -m workers.mail_provider HOST PORT` prints each email."""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

_seen: set[str] = set()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        message = self.rfile.read(int(self.headers["Content-Length"]))
        if (key := self.headers["Idempotency-Key"]) not in _seen:
            _seen.add(key)
            print("email:", message.decode(), flush=True)
        self.do_GET()

    def do_GET(self) -> None:
        self.send_response(204)
        self.end_headers()


if __name__ == "__main__":
    HTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
