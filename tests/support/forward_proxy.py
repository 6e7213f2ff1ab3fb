"""A forward proxy on loopback. Whatever host a CONNECT names, it dials that port on loopback."""

import base64
import socket
import socketserver
import ssl
import threading
from contextlib import suppress
from http.client import parse_headers


class ForwardProxy(socketserver.ThreadingTCPServer):
    """`login` is "USER:PASSWORD". `inspects` is a certificate and key with which it ends TLS."""

    daemon_threads = True

    def __init__(self, login=None, status=None, inspects=None):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.login, self.status, self.inspects = login, status, inspects
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.asked = []
        """The HOST:PORT of each CONNECT, with the status that it got."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        proxy = self.server
        method, self.target, _ = self.rfile.readline().decode().split()
        given = parse_headers(self.rfile)["Proxy-Authorization"]
        if proxy.login and given != "Basic " + base64.b64encode(proxy.login.encode()).decode():
            self._reply(407)
        elif proxy.status or method != "CONNECT":
            self._reply(proxy.status or 405)
        elif proxy.inspects:
            self._inspect()
        else:
            self._forward()

    def _reply(self, status):
        self.server.asked.append((self.target, status))
        self.wfile.write(f"HTTP/1.1 {status} Whatever\r\n\r\n".encode())

    def _inspect(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.server.inspects)
        self._reply(200)
        with suppress(OSError), context.wrap_socket(self.connection, server_side=True) as tls:
            tls.recv(1)

    def _forward(self):
        try:
            far = socket.create_connection(("127.0.0.1", int(self.target.rpartition(":")[2])))
        except OSError:
            self._reply(503)
            return
        self._reply(200)
        with far:
            back = threading.Thread(target=_copy, args=(far, self.connection), daemon=True)
            back.start()
            _copy(self.connection, far)
            back.join()


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
