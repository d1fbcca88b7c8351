"""A tank of water as a TCP server, with the habits of real ones. SIGUSR1 makes it leak without end."""

import argparse
import os
import random
import signal
import socket
import sys
import threading
import time

parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("--step-s", type=float, default=0)
parser.add_argument("--loading-s", type=float, default=0, help="for so long it listens, and is not ready")
parser.add_argument("--once", action="store_true", help="serve one connection, and end")
parser.add_argument("--worlds", action="store_true", help="give each connection a world of its own")
parser.add_argument("--noisy", action="store_true", help="ignore the seed")
parser.add_argument("--fail", choices=["exit", "never"])
options = parser.parse_args()


def serve(connection, world, ready_at):
    with connection, connection.makefile("rw") as stream:
        for line in stream:
            word, number = line.split()
            if time.monotonic() < ready_at:
                answer = "loading"
            elif word == "hello":
                answer = os.environ.get("GREETING", "ready")
            else:
                if word == "reset":
                    world["random"] = random.Random(None if options.noisy else int(number))
                    world["level"] = world["random"].uniform(0.2, 0.8)
                else:
                    time.sleep(options.step_s)
                    world["level"] += 0.1 * int(number) - world["random"].uniform(0, 0.1)
                answer = repr(world["level"])
            print(answer, file=stream, flush=True)


def leak(*_):
    held = []
    while True:
        held.append(b"." * 2**23)
        time.sleep(0.02)


signal.signal(signal.SIGUSR1, leak)
print("The tank is filling.", flush=True)
if options.fail == "exit":
    sys.exit("No licence for the tank.")
if options.fail == "never":
    time.sleep(3600)

listener = socket.socket()  # Without SO_REUSEADDR, its port stays in use after its end.
listener.bind(("127.0.0.1", options.port))
listener.listen()
loaded_at = time.monotonic() + options.loading_s
only_world = {}
while not options.once:
    arguments = (listener.accept()[0], {} if options.worlds else only_world, loaded_at)
    threading.Thread(target=serve, args=arguments, daemon=True).start()
serve(listener.accept()[0], only_world, loaded_at)
