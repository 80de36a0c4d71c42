"""Your own Gymnasium environment. Run this file, or name it as env.id=oven:Oven-v0."""

import gymnasium
import numpy as np

import torchkrl

TARGET = 180.0


class Oven(gymnasium.Env):
    """Watts warm an element, which warms the air. Both temperatures are in degrees Celsius."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), float)
    action_space = gymnasium.spaces.Box(0, 3000, (1,), float)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.element = self.air = self.np_random.uniform(100, 220)
        return np.array([self.element, self.air]), {}

    def step(self, action: np.ndarray) -> tuple:
        flow = self.element - self.air
        self.element += 0.03 * action[0] - 0.3 * flow
        self.air += 0.06 * flow - 0.04 * (self.air - 20)
        reward = -(((self.air - TARGET) / 50) ** 2)
        return np.array([self.element, self.air]), reward, False, False, {}


gymnasium.register("Oven-v0", Oven, max_episode_steps=30)

if __name__ == "__main__":
    run = torchkrl.train(torchkrl.GPOnline(), "Oven-v0", transitions=100, eval_episodes=5)
    env, policy = Oven(), run.policy()
    observation, _ = env.reset(seed=0)
    for _ in range(30):
        observation, *_ = env.step(policy.predict(observation)[0])
    print(f"The air is at {observation[1]:.1f} degrees.")
