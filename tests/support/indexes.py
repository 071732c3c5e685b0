"""Package indexes on loopback, which may ask for a password."""

import base64
import os
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class _Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        secret = self.server.secret
        login = base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]).decode()
        if secret and secret not in login + self.path:
            self.send_response(401)
            self.send_header("Content-Length", "0")
            return self.end_headers()
        self.server.on_request()
        return super().send_head()

    def log_message(self, *_):
        pass


def only_index(url, folder):
    """The variables that make `url` pip's index. No other that this machine has set applies."""
    return {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": url,
        "PIP_FIND_LINKS": "",
        "XDG_CONFIG_HOME": str(folder / "config"),
        "XDG_CACHE_HOME": str(folder / "cache"),
        # A request for PyPI, which only a fault could cause, gets no further than the index.
        "HTTPS_PROXY": url,
        "UV_HTTP_RETRIES": "0",
    }


@contextmanager
def serving(folder, secret=None, on_request=lambda: None):
    """Yields "127.0.0.1:PORT". With each wheel in a folder of its name, that is an index.

    A request must hold the `secret`, in its login or its URL.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        server.secret, server.on_request = secret, on_request
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
