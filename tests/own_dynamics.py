"""A user's own model, which `gp_mpc` trains with and plans in: a tank, by Torricelli's law."""

import torch

import torchkrl
from torchkrl import Actions, Space
from torchkrl.dynamics import Dynamics
from torchkrl.records import record


def terms(levels, pumps):
    return torch.cat([pumps, -levels.clamp(min=1e-6).sqrt()], -1)


@record("draining_tank")
class Tank(Dynamics):
    """`rates` are those of the inflow and the outflow."""

    rates: torch.Tensor

    def spaces(self):
        return Space(["level"], [0], [10]), Actions(["pump"], [0], [1])

    def move(self, states, actions):
        return states + terms(states, actions) @ self.rates


class TankMPC(torchkrl.GPMPC):
    def own_dynamics(self, data):
        changes = data.next_states - data.states
        return Tank(torch.linalg.pinv(terms(data.states, data.actions)) @ changes)
