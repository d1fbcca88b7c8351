"""`python -m benchmarks.peers PEER OVERRIDE...` trains with that peer, a turn for each line of its input.

It prints an empty line once it is compiled and learning, and then each turn's steps, seconds and CPU seconds.
"""

import importlib
import os
import sys

from benchmarks.peers.turns import TURN_S, take_turn, warm_up
from harness.config.compose import compose

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Peers have things to say too.
    config = compose(sys.argv[2:])
    counts = importlib.import_module(f"benchmarks.peers.{sys.argv[1]}").train(config)
    step = warm_up(counts, config)
    print(file=answers)
    for _ in sys.stdin:
        turn = take_turn(counts, step, 0 if sys.argv[1] == "unguarded" else TURN_S)
        step += turn.steps
        print(*turn, file=answers)
    counts.close()
