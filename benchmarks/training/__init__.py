"""The benchmark `training`: the same comparisons through main_ppo itself, on the CPU back end."""
