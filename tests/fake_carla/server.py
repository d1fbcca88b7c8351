"""A stand-in for CARLA's server: `server.py LEAK_KIB [PORT]`. It answers ticks, and leaks at each.

It holds one world, which belongs to the client that loaded one last. Any other client's tick fails.
"""

import socketserver
import sys

LOAD = b"L"
TICK = b"T"
DONE = b"."


class Connection(socketserver.BaseRequestHandler):
    def handle(self):
        server = self.server
        for request in iter(lambda: self.request.recv(1), b""):
            if request == LOAD:
                server.owner = self
            else:
                server.leaked.append(b"." * server.leak_kib * 1024)
            self.request.sendall(DONE if server.owner is self else b"!")


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, leak_kib=0, port=2000):
        super().__init__(("127.0.0.1", port), Connection)
        self.leak_kib = leak_kib
        self.leaked = []
        self.owner = None


if __name__ == "__main__":
    Server(*map(int, sys.argv[1:])).serve_forever()
