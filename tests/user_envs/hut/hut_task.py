def reward(values):
    return -abs(values["room"] - 20) * values["timestep_hours"], {"timesteps": 1}
