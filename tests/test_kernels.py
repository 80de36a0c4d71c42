import math

import pytest
import torch
from watchers import no_stray_tensors

from torchkrl import Gaussians, InputError, Space
from torchkrl.components import rebuild
from torchkrl.kernels import KernelExpansion, Scaling

SPACE = Space(("x", "angle", "z"), (-2, -math.pi, -10), (2, math.pi, 10), angles=(1,))
KERNELS = [
    Gaussians([0.1]),
    Gaussians([0.1, 0.3]),
    Gaussians([0.2], symmetric=True),
    Gaussians([0.2], projections=2),
    Gaussians([0.1, 0.3], symmetric=True, projections=1),
]


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return SPACE.spread(torch.rand(2, count, 3, dtype=torch.float64, generator=generator))


def expansion(kernel, outputs=1):
    return KernelExpansion(kernel, Scaling.of(SPACE, 2, "cpu"), outputs)


def matrix(kernel, centres, states):
    values = expansion(kernel)
    return values.basis(values.offer(centres))(states)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_contract_of_a_kernel_set(kernel):
    centres, states = points(4, 0), points(7, 1)
    with no_stray_tensors():
        values = matrix(kernel, centres, states)
    assert values.shape == (2, 7, 4 * kernel.kinds(3))
    turned = states + torch.tensor([0, 6 * math.pi, 0], dtype=torch.float64)
    torch.testing.assert_close(matrix(kernel, centres, turned), values)
    torch.testing.assert_close(matrix(kernel, centres.flip(0), states.flip(0)), values.flip(0))
    assert torch.equal(matrix(rebuild(kernel.spec()), centres, states), values)
    assert torch.allclose(matrix(kernel, centres, -states), values) == kernel.even


def test_gaussians_follow_their_formula():
    centres, states = points(1, 2), points(9, 3)
    x, angle, z = (states - centres).unbind(-1)
    parts = [(x / 4) ** 2, (torch.sin(angle / 2) / math.pi) ** 2, (z / 20) ** 2]
    full = torch.stack([torch.exp(-sum(parts) / (2 * w**2)) for w in (0.1, 0.3)], -1)
    torch.testing.assert_close(matrix(Gaussians([0.1, 0.3]), centres, states), full)
    single = torch.exp(-torch.stack(parts, -1) / (2 * 0.2**2))
    torch.testing.assert_close(matrix(Gaussians(0.2, projections=1), centres, states), single)
    mirrored = matrix(Gaussians([0.1, 0.3]), -centres, states)
    even = matrix(Gaussians([0.1, 0.3], symmetric=True), centres, states)
    torch.testing.assert_close(even, full + mirrored)


def test_an_expansion_drops_zero_weights_and_loads_at_any_size():
    values, centres, states = expansion(KERNELS[1]), points(3, 4), points(5, 5)
    weights = torch.tensor([[0, 1, 0, -2, 0, 0], [3, 0, 0, 0, 4, 5]], dtype=torch.float64)
    values.assign(values.offer(centres), weights)
    expected = matrix(KERNELS[1], centres, states) @ weights[..., None]
    assert values.weights.tolist() == [[1, -2, 0], [3, 4, 5]]
    torch.testing.assert_close(values(states), expected)
    torch.testing.assert_close(values.replica(1)(states[1:]), expected[1:])
    fresh = expansion(KERNELS[1])
    assert not fresh(states).any()
    fresh.load_state_dict(values.state_dict())
    assert torch.equal(fresh(states), values(states))


@pytest.mark.parametrize("widths", [[-0.1], [0], [], ["a"], [math.nan], [[0.1]]])
def test_bad_widths_are_refused(widths):
    with pytest.raises(InputError, match=r"kernel\.widths"):
        Gaussians(widths)
