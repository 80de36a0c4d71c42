"""Dict and Tuple observations, against the same plant flattened by hand."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from rigs import Slider
from test_gym import each_learner, train

import torchkrl
from torchkrl import Gym, InputError, KernelQ, TorchKRLError
from torchkrl.envs.adapt import adapted


def box(*shape):
    return spaces.Box(-9, 9, shape, np.float64)


ARM = spaces.Dict([("speed", box(1)), ("joint", spaces.Tuple([box(), spaces.Discrete(2)]))])
NESTED = spaces.Dict([("reward", box()), ("arm", ARM)])
NAMES = ["obs.reward", "arm.speed[0]", "arm.joint.0", "arm.joint.1"]


def nest(flat):
    joint = flat[..., 2], flat[..., 3].astype(int)
    return {"arm": {"joint": joint, "speed": flat[..., 1:2]}, "reward": flat[..., 0]}


def plant(space, arrange):
    def seen(x):
        return arrange(np.array([x[0], np.sin(x[0]), x[0] ** 2 / 9, x[0] > 0], float))

    return lambda: gymnasium.wrappers.TransformObservation(Slider(), seen, space)


@each_learner
def test_every_learner_takes_a_dict(learner):
    env = plant(spaces.Dict(x=box()), lambda flat: {"x": flat[0]})
    policy = train(learner, env, transitions=400 if learner.name == "kernel_q" else 20).policy()
    assert policy.predict({"x": [-1.5, 1.5]})[0].ravel() == pytest.approx([1, -1], abs=0.1)


def test_a_nested_dict_learns_what_its_flat_vector_does(tmp_path, caplog):
    learner = KernelQ(update_steps=10)
    env, flat = plant(NESTED, nest), spaces.Box(np.array([-9, -9, -9, 0]), np.array([9, 9, 9, 1]))
    wanted = train(learner, plant(flat, np.array), transitions=20, eval_episodes=1)
    train(learner, env, transitions=10, eval_episodes=1, out=tmp_path, write_log=True)
    resumed = torchkrl.resume(tmp_path, env=env, transitions=20)
    assert resumed.summary["eval_return"] == wanted.summary["eval_return"]

    policy, points = torchkrl.load(tmp_path), np.random.default_rng(0).uniform(size=(3, 4))
    points[:, 3] = [0, 1, 0]
    actions = wanted.policy().predict(points)[0]
    assert np.array_equal(policy.predict(nest(points))[0], actions)
    assert np.array_equal(policy.predict(points)[0], actions)
    assert policy.step(nest(points[1])) == pytest.approx(actions[1])
    assert np.array_equal(policy.value(nest(points)), wanted.policy().value(points))

    log = tmp_path / "transitions.csv"
    assert log.read_text().splitlines()[0].split(",")[1:5] == NAMES
    again = train(KernelQ(), env, transitions=1, start_log=log)
    assert again.summary["transitions"] == [1]
    assert "20 transitions made" in caplog.text


def test_a_tuple_and_what_is_wrong_with_an_observation(tmp_path):
    space = spaces.Tuple([box(2), spaces.Dict(grid=box(1, 2))])
    env = plant(space, lambda flat: (flat[:2], {"grid": flat[None, 2:]}))
    policy = train(KernelQ(), env, transitions=30, out=tmp_path).policy()
    given = [1, 0.8], {"grid": [[0.1, 1]], "unused": None}
    assert policy.value(given) == policy.value((1, 0.8, 0.1, 1)) != policy.value([0.8, 1, 0.1, 1])
    for wrong, message in [
        (([1, 2], {}), r"observation\[1\]\['grid'\] is missing"),
        (([1, 2, 3], given[1]), r"observation\[0\] must have shape \(2,\)"),
        (([[1, 2]], given[1]), "unlike shapes"),
        ((*given, 0), "A tuple of 3"),
        ([given, given], "An observation holds"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.predict(wrong)
    torchkrl.export_policy(tmp_path, "c", tmp_path / "policy.c")
    assert "observation[3]: obs1.grid[0][1]" in (tmp_path / "policy.c").read_text()


def test_angles_by_name():
    seen = Gym(source=plant(NESTED, nest), angles=["arm.joint.0", [0, "arm.speed[0]"]]).task()
    assert (seen.observations.angles, seen.observations.pairs) == ([2], [[0, 1]])
    with pytest.raises(InputError, match=r"Did you mean 'arm.speed\[0\]'"):
        Gym(source=plant(NESTED, nest), angles=["arm.speed"]).task()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"x": box(), "camera": box(2, 2, 3)}, r"\['camera'\] has shape .* like an image"),
        ({"x": box(40), "v": box(40)}, "holds 80 numbers"),
        ({"goal": spaces.Text(5)}, "Text space"),
        ({"x": box(1), "x[0]": box()}, "Two coordinates"),
        ({"x": box()}, r"reset .* observation\['x'\] is missing"),
    ],
)
def test_unusable_entries_are_named(entries, message):
    with pytest.raises(TorchKRLError, match=message):
        train(KernelQ(), plant(spaces.Dict(entries), nest), transitions=1)


def test_a_policy_is_not_run_on_other_keys_of_the_same_size():
    def task(*keys):
        boxes = {key: spaces.Box(-1, 1, (1,)) for key in keys}
        return torchkrl.Gym(source=Slider(observations=spaces.Dict(boxes))).task()

    with pytest.raises(InputError, match="the same keys in the same order"):
        adapted(None, task("angle", "speed"), task("height", "speed"))
