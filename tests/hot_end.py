"""A 3D printer's hot end, in degrees and seconds, and what can go wrong with it."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import torchkrl

AMBIENT, NOISE = 22.0, 0.15


@dataclass
class HotEnd:
    """A cartridge in a block that loses heat to the air and by radiation. Change it as it runs."""

    block: float = AMBIENT
    watts: float = 40.0
    fan: float = 1.0  # A factor on the loss to the air.
    dead_time: int = 2
    sensor: str | float = "sound"  # Or "frozen", "loose", or what it reads.
    resolution: float = 0.0
    seed: int = 0
    rows: list = field(default_factory=list)  # The block, its reading, the power and the status.

    def __post_init__(self):
        self.cartridge = self.bead = self.reading = self.block
        self.rng, self.powers = np.random.default_rng(self.seed), deque([0.0] * 20, 20)

    def read(self):
        if self.sensor in ("sound", "loose"):
            value, step = self.bead + NOISE * self.rng.normal(), self.resolution
            self.reading = step * round(value / step) if step else value
        return self.reading if isinstance(self.sensor, str) else self.sensor

    def heat(self, percent):
        self.powers.appendleft(percent)
        for _ in range(4):
            passed = 1.5 * (self.cartridge - self.block)
            radiated = 2e-11 * ((self.block + 273) ** 4 - (AMBIENT + 273) ** 4)
            lost = 0.075 * self.fan * (self.block - AMBIENT) + radiated
            self.cartridge += (self.watts * self.powers[self.dead_time] / 100 - passed) / 3 / 4
            self.block += (passed - lost) / 9 / 4
            towards, lag = (AMBIENT, 25) if self.sensor == "loose" else (self.block, 2)
            self.bead += (towards - self.bead) / lag / 4

    def run(self, policy, setpoint, steps, **given):
        """The new rows' columns. What is `given` goes to the first step."""
        for time in range(steps):
            seen = self.read()
            power = float(policy.step([seen], setpoint=[setpoint], **({} if time else given))[0])
            self.rows.append((self.block, seen, power, policy.status))
            self.heat(power)
        return np.array(self.rows[-steps:], float).T

    def log(self, path):
        rows = []
        for power in self.rng.uniform(10, 75, 20).repeat(30):
            rows.append((self.read(), power))
            self.heat(power)
        pd.DataFrame(rows, columns=["nozzle", "power"]).to_csv(path, index=False)
        return torchkrl.Log(
            path=path, state="nozzle", action="power", action_low=[0], action_high=[100]
        )
