"""A stand-in for CARLA's server. It answers ticks, and leaks at each."""

import socket
import sys


def serve(listener, leak_kib):
    leaked = []
    with listener.accept()[0] as client:
        while client.recv(1):
            leaked.append(b"." * leak_kib * 1024)
            client.sendall(b".")


if __name__ == "__main__":
    server = socket.create_server(("127.0.0.1", 2000))
    while True:
        serve(server, int(sys.argv[1]))
