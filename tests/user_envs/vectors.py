"""Vector envs whose every transition shows whether it is a real one."""

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Counting(VectorEnv):
    """An env sees its age and its episode's length, and earns 1 and its action. It reuses its buffer."""

    def __init__(self, num_envs, mode="NextStep", flaw=None):
        self.num_envs = num_envs
        self.mode = mode
        self.flaw = flaw
        self.metadata = {} if flaw == "no_mode" else {"autoreset_mode": AutoresetMode(mode)}
        if flaw == "wrong_mode":
            self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = spaces.Box(0, 99, (2,))
        self.single_action_space = spaces.Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options and self.flaw != "no_mask":
            self.begin(options["reset_mask"])
        else:
            self.seen = np.zeros((self.num_envs, 2), np.float32)
            self.begin(np.ones(self.num_envs, bool))
        return self.seen, {}

    def begin(self, mask):
        self.seen[mask, 0] = 0
        self.seen[mask, 1] = self.np_random.integers(1, 6, mask.sum()) + np.random.randint(5)

    def step(self, actions):
        was_over = self.seen[:, 0] == self.seen[:, 1]
        assert self.mode == "NextStep" or not was_over.any()
        self.seen[:, 0] += 1
        self.begin(was_over)
        over = self.seen[:, 0] == self.seen[:, 1]
        info = {"age": self.seen[:, 0].copy()}
        is_long = self.seen[:, 1] > 5
        if self.mode == "SameStep" and over.any():
            last = np.full(self.num_envs, None)
            for env in np.flatnonzero(over):
                last[env] = self.seen[env].copy()
            self.begin(over)
            final = {"final_obs": last, "final_info": info} if self.flaw != "no_final" else {}
            info = {"age": self.seen[:, 0].copy(), **final}
        rewards = np.where(was_over, -1000.0, np.nan if self.flaw == "no_number" else 1.0 + actions)
        return self.seen, rewards, over & ~is_long, over & is_long, info


class Saved(Counting):
    def get_state(self):
        return {"seen": self.seen}

    def set_state(self, state):
        self.seen = state["seen"]


class HalfSaved(Counting):
    def get_state(self):
        return {}

    def set_state(self, state):
        pass
