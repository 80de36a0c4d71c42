"""Control tasks on which no default was tuned, each with an LQR controller as its reference."""

import gymnasium
import numpy as np
from scipy.linalg import solve_discrete_are

SUBSTEPS, STEPS, EFFORT = 5, 80, 0.02


class Plant(gymnasium.Env):
    """Hold the state at `goal`. The cost is quadratic in units of `scale`; sensors are noisy."""

    goal: np.ndarray
    scale: np.ndarray
    noise: np.ndarray
    rest: np.ndarray  # The action that holds the goal.
    limits: tuple[list[float], list[float]]
    seconds: float

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.goal.shape, float)
        self.action_space = gymnasium.spaces.Box(*np.array(self.limits, float), dtype=float)
        self.reach = (self.action_space.high - self.action_space.low) / 2

    def rate(self, state: np.ndarray, action: np.ndarray) -> list[float]:
        raise NotImplementedError

    def move(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        for _ in range(SUBSTEPS):
            state = state + self.seconds / SUBSTEPS * np.array(self.rate(state, action))
        return state

    def sensed(self) -> np.ndarray:
        return self.np_random.normal(self.state, self.noise)

    def reset(self, *, seed: int | None = None, options: None = None) -> tuple:
        super().reset(seed=seed)
        self.state = self.goal + self.scale * self.np_random.uniform(-1, 1, len(self.goal))
        self.age = 0
        return self.sensed(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.state, self.age = self.move(self.state, action), self.age + 1
        cost = np.square((self.state - self.goal) / self.scale).sum()
        cost += EFFORT * np.square((action - self.rest) / self.reach).sum()
        return self.sensed(), -cost, False, self.age >= STEPS, {}

    def lqr_gain(self) -> np.ndarray:
        a, b = (
            np.column_stack([(self.move(*nudge(1e-5 * e)) - self.goal) / 1e-5 for e in np.eye(n)])
            for n, nudge in (
                (len(self.goal), lambda d: (self.goal + d, self.rest)),
                (len(self.rest), lambda d: (self.goal, self.rest + d)),
            )
        )
        effort = np.diag(EFFORT / self.reach**2)
        cost = solve_discrete_are(a, b, np.diag(self.scale**-2.0), effort)
        return np.linalg.solve(effort + b.T @ cost @ b, b.T @ cost @ a)


class Tanks(Plant):
    """A pump (litres a minute) fills one tank, which drains through another (levels in mm)."""

    goal, scale, noise = np.array([400.0, 400]), np.array([350.0, 120]), np.array([2.0, 2])
    rest, limits, seconds = np.array([6.0]), ([0], [15]), 8.0

    def rate(self, state: np.ndarray, action: np.ndarray) -> list[float]:
        upper, lower = 0.3 * np.sqrt(state.clip(0))
        return [action[0] - upper, upper - lower]


class Dish(Plant):
    """A top-heavy antenna on a motor (volts), seen in degrees and revolutions a minute."""

    goal, scale, noise = np.array([90.0, 0]), np.array([40.0, 25]), np.array([0.2, 0.2])
    rest, limits, seconds = np.array([0.0]), ([-24], [24]), 0.05

    def rate(self, state: np.ndarray, action: np.ndarray) -> list[float]:
        return [6 * state[1], 5 * action[0] - 0.8 * state[1] - 50 * np.cos(np.radians(state[0]))]


class Barge(Plant):
    """Two skewed thrusters (kN) hold a barge against a current: metres on a chart, and knots."""

    goal, scale = np.array([5200.0, -830, 0, 0]), np.array([20.0, 20, 3, 3])
    noise = np.array([0.1, 0.1, 0.02, 0.02])
    rest, limits, seconds = np.array([4.0, 2]), ([-40, -40], [40, 40]), 2.0

    def rate(self, state: np.ndarray, action: np.ndarray) -> list[float]:
        speed, (first, second) = state[2:], action - self.rest
        thrust = 0.012 * np.array([first + 0.5 * second, second - 0.3 * first])
        return [*(0.514 * speed), *(thrust - 0.02 * speed * np.hypot(*speed))]


def reference_returns(plant: Plant, episodes: int) -> tuple[float, float]:
    """The mean returns of random actions and of the LQR controller."""
    space, gain = plant.action_space, plant.lqr_gain()
    space.seed(0)
    totals = [0.0, 0.0]
    for index, act in enumerate(
        (
            lambda _: space.sample(),
            lambda seen: (plant.rest - gain @ (seen - plant.goal)).clip(space.low, space.high),
        )
    ):
        for seed in range(episodes):
            seen, _ = plant.reset(seed=seed)
            for _ in range(STEPS):
                seen, reward, *_ = plant.step(act(seen))
                totals[index] += reward / episodes
    return totals[0], totals[1]
