"""The trajectory planner against known optima, its two back ends, and `gp_mpc` as a whole."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from rigs import Slider
from scipy.linalg import solve_discrete_are
from test_log_learning import slider_log
from test_planners import dynamic_programming, true_mdp

import torchkrl
from benchmarks.crane_and_drone import BlackBox, Crane
from torchkrl import GPMPC, Actions, Gym, InputError, Log, Pendulum, Reward, Simulator, Space
from torchkrl.dynamics import rollout
from torchkrl.envs.rewards import GaussianReward, QuadraticReward
from torchkrl.gp.expansion import Expansion
from torchkrl.models.contacts import contacts
from torchkrl.models.encoding import Encoding
from torchkrl.models.gp_dynamics import GPDynamics, fit_dynamics
from torchkrl.models.kalman import KalmanFilter
from torchkrl.models.memory.narx import Narx
from torchkrl.models.observer import Observer
from torchkrl.objectives.limits import Limits
from torchkrl.objectives.objective import Objective
from torchkrl.objectives.termination import HalfSpaces, TerminalVote, fit_quadric_sets
from torchkrl.planners.base import MDP, Penalty
from torchkrl.planners.trajectory import torch_backend
from torchkrl.planners.trajectory.design import design
from torchkrl.planners.trajectory.numba_backend import Compiled
from torchkrl.planners.trajectory.problem import Plan
from torchkrl.planners.trajectory.tightening import variance_along
from torchkrl.policies.agent import Agent
from torchkrl.streams import Streams

CPU, STREAMS = torch.device("cpu"), Streams.seeded(0, 1)


def train(learner, env, **settings):
    quiet = {"progress": False, "figures": False, "eval_episodes": 0}
    return torchkrl.train(learner, env, **quiet | settings)


@dataclass(eq=False)
class Linear(Simulator):
    observations = Space("abcd", [-9] * 4, [9] * 4)
    actions = Actions("uv", [-30] * 2, [30] * 2)
    seed: int = 0

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        self.a, self.b = np.eye(4) + 0.2 * rng.normal(size=(4, 4)), rng.normal(size=(4, 2))
        self.state_reward = QuadraticReward([0] * 4, [1, 2, 1, 3])

    def move(self, states, actions):
        return states @ torch.tensor(self.a).T + actions @ torch.tensor(self.b).T


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_linear_plant_the_plan_is_the_riccati_solution(compiled, seed):
    env = Linear(seed)
    data, encoding = env.sample(STREAMS, 60).replica(0), Encoding(*env.spaces())
    dynamics = fit_dynamics(encoding, data, 60) if compiled else env
    mdp = MDP(dynamics, Objective(env.observations, env.state_reward), 0.95)
    problem = design(mdp, data, repeat=1, horizon=40).problem
    effort = torch.tensor([0.0] * 5 + [0.5] * 2).double().diag()[None]
    ones = torch.ones(6).double()
    cost = replace(problem.cost.plus(Expansion.quadratic(0 * ones, ones, effort), 0.0), unit=1e-3)
    problem, starts = replace(problem, cost=cost), data.states[:3] / 20
    zeros = Plan(*(torch.zeros(3, 40, *shape).double() for shape in ((4,), (2,), (2, 4))))
    optimise = Compiled(problem) if compiled else partial(torch_backend.optimise, problem)
    plan, costs = optimise(starts, zeros, 25)

    a, b, r = 0.95**0.5 * env.a, 0.95**0.5 * env.b, 0.5 * np.eye(2)
    value = solve_discrete_are(a, b, np.diag([1, 1 / 4, 1, 1 / 9]), r)
    gains, x = -np.linalg.solve(r + b.T @ value @ b, b.T @ value @ a), starts.numpy()
    np.testing.assert_allclose(plan.gains[0, 0], gains, atol=5e-3)
    np.testing.assert_allclose(plan.actions[:, 0], x @ gains.T, atol=5e-3)
    np.testing.assert_allclose(costs, (x @ value * x).sum(1), rtol=1e-2)


@pytest.mark.slow
def test_on_the_true_pendulum_it_earns_what_dynamic_programming_does():
    env, returns = Pendulum(), []
    env.actions = Actions(["torque"], [-5], [5])
    mdp, starts = true_mdp(env, 0.99), env.evaluation_starts(8, CPU)
    planner = design(mdp, env.sample(STREAMS, 200).replica(0), horizon=20)
    optimal = dynamic_programming(env, 0.95, size=101)
    for policy in (planner.policy(), lambda states, _: optimal(states)):
        returns.append(mdp.rollout(policy, starts, 40)[1].sum(0).mean().item())
    assert returns[0] > 0.95 * returns[1]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {"repeat": 3}),  # An angle, a learned reward, and a held action.
        ("CartPole-v1", {}),  # A failure.
        ("Acrobot-v1", {}),  # Numbered actions.
        ("rigs:SliderWithHole-v0", {}),
        (torchkrl.ParkOnHill(), {}),  # A goal, and bounds on the state.
    ],
    ids=str,
)
def test_the_two_back_ends_agree(env, settings, hurry):
    hurry()
    learner = GPMPC(update_steps=60, horizon=8, **settings)
    planner = train(learner, env, transitions=60).learner.explorers[0].planner
    problem, starts = planner.problem, planner.points[::10]
    if env == "CartPole-v1":  # The same set as a goal, too.
        cost = problem.cost
        problem = replace(
            problem, cost=cost.plus(replace(cost.terms, forms=cost.terms.forms[:1]), 1.0)
        )
    plan = planner._open_loop(starts, planner._sequences[0, : len(starts)])
    for iterations, tolerance in ((0, 1e-7), (2, 1e-4)):
        ours, costs = Compiled(problem)(starts, plan, iterations)
        theirs, expected = torch_backend.optimise(problem, starts, plan, iterations)
        torch.testing.assert_close(costs, expected, rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(ours.actions, theirs.actions, rtol=0, atol=100 * tolerance)


@dataclass(eq=False)
class Line(Simulator):
    observations = Space("x", [-3], [3])
    actions = Actions("u", [-1], [1])
    state_reward = QuadraticReward([2], [3])

    def move(self, states, actions):
        return states + 0.5 * actions


@pytest.fixture(scope="module")
def line():
    """A learned model with its true objective, and its data."""
    env = Line()
    data = env.sample(STREAMS, 60).replica(0)
    dynamics = fit_dynamics(Encoding(*env.spaces()), data, 30)
    return MDP(dynamics, Objective(env.observations, env.state_reward), 0.95), data


def path_of(mdp, data):
    planner = design(mdp, data, repeat=1, horizon=6)
    return mdp.rollout(planner.policy(), torch.zeros(1, 1).double(), 7)[0].states.flatten()


class Reversed(GPDynamics):
    def move(self, states, actions):
        return super().move(states, -actions)


class ReversedWithMemory(Narx):
    def move(self, states, actions):
        return super().move(states, -actions)


class Mirrored(QuadraticReward):
    def expected(self, mean, variance):
        return super().expected(-mean, variance)


def test_a_subclass_own_move_or_reward_is_planned_with(line):
    mdp, data = line
    plain = mdp.dynamics
    for changes, end in (
        ({"dynamics": Reversed(plain.encoding, plain.gp)}, 2),
        ({"dynamics": ReversedWithMemory(plain.lags, plain.gp, plain.process, plain.sensor)}, 2),
        ({"objective": replace(mdp.objective, reward=Mirrored([2], [3]))}, -2),
    ):
        assert path_of(replace(mdp, **changes), data)[-1] == pytest.approx(end, abs=0.1)
    assert isinstance(design(mdp, data)._backend, Compiled)


@pytest.mark.parametrize(
    ("side", "least", "most"), [((0, 1.0, 1.5, -50.0), -1, 1.5), ((0, -1.0, 1.5, 50.0), -3, -1.5)]
)
def test_a_terminal_side_is_shunned_or_sought_as_it_pays(side, least, most, line):
    mdp, data = line
    objective = replace(mdp.objective, terminal_sets=[HalfSpaces.of([side], data.states)])
    path = path_of(replace(mdp, objective=objective), data)
    assert least <= path[path.abs().argmax()] < most


def test_what_a_trajectory_cannot_honour_is_refused(line):
    class Taxed(Objective):
        def __call__(self, states, actions, after):
            outcome = super().__call__(states, actions, after)
            return outcome._replace(reward=outcome.reward - actions[:, 0].abs())

    mdp, data = line
    ones, objective = torch.ones(1).double(), mdp.objective
    vote = TerminalVote(ones[None], ones, -ones, ones, [])
    for name, changes in {
        "Penalty": {"penalty": Penalty(objective.space, ones, 1.0, -1.0)},
        "TerminalVote": {"objective": replace(objective, terminal_sets=[vote])},
        "Taxed": {"objective": Taxed(objective.space, objective.reward)},
    }.items():
        with pytest.raises(InputError, match=f"cannot honour this {name}"):
            design(replace(mdp, **changes), data)
    env = Pendulum()
    data, mdp = env.sample(STREAMS, 20).replica(0), true_mdp(env, 0.9)
    sides = [HalfSpaces.of([(0, 1.0, 2.0, 0.0)], data.states)]
    with pytest.raises(InputError, match="side on the angle 'angle'"):
        design(replace(mdp, objective=replace(mdp.objective, terminal_sets=sides)), data)


@dataclass(eq=False)
class Oven(Simulator):
    """It is sampled from 20 to 33 degrees."""

    observations = Space("T", [20], [33])
    actions = Actions("u", [0], [100])
    state_reward = GaussianReward([50], [5])

    def move(self, states, actions):
        return states + (20 + 0.8 * actions - states) / 15


@pytest.fixture(scope="module")
def oven():
    """Its model, and the steps that end within the range."""
    env = Oven()
    data = env.sample(STREAMS, 60).replica(0)
    data = data.rows(data.next_states[:, 0] < 33)
    return fit_dynamics(Encoding(*env.spaces()), data, 30), data


def heat(oven, reward, limit, load, top=np.inf, filtered=False):
    """The last temperature and power, where the readings are declared to end at `top`."""
    (dynamics, data), space = oven, Space("T", [-np.inf], [top])
    dynamics = replace(dynamics, encoding=Encoding(space, Oven.actions))
    limits = Limits.of(Space("T", [-np.inf], [limit]), 1, CPU)
    planner = design(MDP(dynamics, Objective(space, reward, limits=limits), 0.99), data)
    kalman = KalmanFilter(dynamics, epistemic=True) if filtered else None
    agent, seen = Agent(Observer(space, []), planner, kalman), torch.full((1, 1), 30.0).double()
    memory = agent.initial_state(seen)
    for _ in range(80):
        power, memory = agent.advance(seen, memory)
        seen = Oven().move(seen, power) + load / 15
    return seen.item(), power.item()


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("top", [np.inf, 55, 50])
def test_a_limit_beyond_the_data_acts_on_the_real_reading(top, filtered, oven):
    assert 48 < heat(oven, Oven.state_reward, 55, 25, top, filtered)[0] < 55
    # This load alone holds the oven at 65 degrees.
    assert heat(oven, Oven.state_reward, 55, 45, top, filtered) == pytest.approx((65, 0), abs=0.3)


def test_a_limit_outweighs_a_goal_that_the_data_never_neared(oven):
    assert 43 < heat(oven, GaussianReward([50], [3]), 45, 0)[0] <= 45


def test_the_variance_along_a_plan_is_that_of_its_noisy_runs():
    class Shaken(Linear):
        process_noise = (0.1, 0.2, 0.05, 0.1)

    env, streams = Shaken(0), Streams.seeded(1, 1)
    data, noise = env.sample(STREAMS, 60).replica(0), torch.tensor(env.process_noise).double()
    mdp = MDP(env, Objective(env.observations, env.state_reward), 0.95)
    planner, start = design(mdp, data, repeat=1, horizon=8), data.states[:1] / 20
    plan = planner.plan_in(planner.act(start, planner.initial_state(start))[1])

    def law(states, time):
        return plan.actions[0, time] + (states - plan.states[0, time]) @ plan.gains[0, time].T

    def shaken(states, moved, time):
        return moved + noise * streams.normal("noise", time, 4000, 4)[0]

    runs = rollout(env.move, law, start.expand(4000, -1), 7, shaken).states
    torch.testing.assert_close(
        variance_along(planner.problem, plan)[0], runs.var(1), rtol=0.1, atol=1e-12
    )


def test_a_limit_can_differ_from_stage_to_stage(line):
    mdp, data = line
    high = torch.tensor([[3.0]] * 4 + [[0.6]]).double()
    objective = replace(mdp.objective, limits=Limits(-torch.inf * high, high))
    planner = design(replace(mdp, objective=objective), data, repeat=1, horizon=7)
    start = torch.zeros(1, 1).double()
    state = planner.initial_state(start)
    for _ in range(3):
        state = planner.act(start, state)[1]
    path = planner.plan_in(state).states[0, :, 0]
    assert path[4:].max() <= 0.6 < 0.8 < path[:4].max()


def test_a_quadric_finds_the_height_of_two_links():
    space = Space("ab", [-np.pi] * 2, [np.pi] * 2, angles=(0, 1))
    data = Pendulum().sample(STREAMS, 2000).replica(0)
    states = space.spread(STREAMS.uniform("links", 0, 2000, 2)[0])
    high = states[:, 0].cos() + states.sum(1).cos() > 1
    data = data._replace(next_states=states, terminated=high, rewards=high.double() - 1)
    (found,) = fit_quadric_sets(data.rows(torch.arange(1000)), space, 0.99)
    assert found.reward == 0
    assert ((found(states, 0 * states)[0] == 0) == high)[1000:].double().mean() > 0.96


def test_contacts_are_left_out_of_the_model():
    env = Pendulum()
    data = env.sample(STREAMS, 200).replica(0)
    data = data.rows(data.next_states[:, 1].abs() < 10)
    bounced = torch.arange(len(data.states)) % 25 == 3
    data.next_states[bounced, 1] = data.next_states[bounced, 1] * 0.3 + 3
    moved = (env.move(data.states, data.actions) - data.next_states).abs().amax(1) > 1
    kept = data.rows(contacts(fit_dynamics(Encoding(*env.spaces()), data, 100), data).clear)
    assert len(data.states) - bounced.sum() <= len(kept.states) <= len(data.states) - moved.sum()


@pytest.mark.slow
def test_it_balances_a_pole_from_200_steps():
    run = train(GPMPC(), Gym("CartPole-v1", {"max_episode_steps": 200}), transitions=200, seed=1)
    assert run.evaluate(2)["eval_return"] == 200


@pytest.mark.slow
def test_a_limit_is_kept_while_learning_and_after(tmp_path):
    objective = Reward(limits={"obs2": [None, 0.8]})
    run = train(
        GPMPC(), lambda: BlackBox(Crane()), transitions=300, objective=objective, out=tmp_path
    )
    assert (run.learner.data.next_states[0, 100:, 2] > 0.8).double().mean() < 0.01
    policy, env, speeds = torchkrl.load(tmp_path), BlackBox(Crane()), []
    seen, _ = env.reset(seed=0)
    for _ in range(100):
        seen, *_ = env.step(policy.step(seen))
        speeds.append(seen[2])
    assert 0.6 < max(speeds) <= 0.8
    assert abs(seen[0]) < 0.2


def test_a_limit_outweighs_the_reward():
    run = train(GPMPC(), Slider, transitions=50, objective=Reward(limits={0: [0.7, None]}))
    policy, x = run.policy(), 2.0
    for _ in range(10):
        x += 0.5 * policy.step([x]).item()
    assert 0.7 <= x < 1


def test_from_a_log_with_a_safe_action_and_no_plain_c(tmp_path):
    log = Log(**slider_log(tmp_path / "log.csv"), goal=0, tolerance=0.1)
    objective = Reward(bridge_steps=0, safe_action=0.25)
    run = train(GPMPC(), log, out=tmp_path / "run", objective=objective)
    policy = torchkrl.load(run.folder)
    np.testing.assert_allclose(policy.predict([[-1.5], [0.2]])[0][:, 0], [1, -0.4], atol=0.03)
    policy.step([1.0])
    assert policy.step([np.nan]) == [0.25]
    with pytest.raises(InputError, match="--format mcu"):
        torchkrl.export_policy(run.folder, "c", tmp_path / "policy.c", max_features=20)


def test_an_action_is_ready_when_there_is_no_time_to_plan():
    policy, x = train(GPMPC(action_seconds=1e-9), Slider, transitions=50).policy(), 1.5
    for _ in range(30):
        x += 0.5 * policy.step([x]).item()
    assert abs(x) < 0.75


@pytest.mark.parametrize(
    ("learner", "objective", "message"),
    [
        (GPMPC(), {"limits": {"speed": [0, 1]}}, "Unknown reading in objective.limits"),
        (GPMPC(), {"limits": {0: [2, 1]}}, "must be below"),
        (GPMPC(), {"limits": {0: 3}}, r"needs \[low, high\]"),
        (GPMPC(), {"safe_action": 7}, "objective.safe_action must be in"),
        (torchkrl.GPOnline(), {"limits": {0: [0, 1]}}, "Use learner=gp_mpc"),
    ],
)
def test_an_objective_that_cannot_be_kept_is_refused(learner, objective, message):
    with pytest.raises(InputError, match=message):
        train(learner, Slider, objective=Reward(**objective))


@pytest.mark.slow
def test_the_command_line_evaluates_once_and_draws_a_trial(cli, hurry, tmp_path):
    hurry()
    keys = "learner=gp_mpc env.id=rigs:Slider-v0 train.transitions=60 hydra.run.dir=run"
    status, output = cli(*keys.split(), "objective.limits={obs0:[null,2.5]}")
    assert status == 0, output
    assert (tmp_path / "run/figures/trial.png").exists()
    run = torchkrl.resume(tmp_path / "run")
    assert run.metrics.column("eval_return").isnan().all()
    assert (run.settings.eval_episodes, run.learner.task.limits.high) == (5, [2.5])
    assert run.summary["eval_return"] == pytest.approx(run.evaluate(5)["eval_return"].tolist())
