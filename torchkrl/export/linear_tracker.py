"""A tracking controller as a filter and one linear law, for formats that cannot carry a solver."""

import torch
from jaxtyping import Float
from torch import Tensor

from torchkrl.dynamics import Controls, States
from torchkrl.errors import InputError
from torchkrl.export.shrinking import saturating_fit
from torchkrl.models.memory.kalman import Belief
from torchkrl.planners.tracking.design import perturbed
from torchkrl.planners.tracking.loop import UNREST, Memory, TrackingLoop
from torchkrl.planners.tracking.redundancy import cancelled
from torchkrl.planners.tracking.trials import Control, Trials


class LinearTracker:
    """The next effect is the last plus gains times terms that are all zero at rest on the setpoint.

    So it leaves no offset. Its memory is whether it has begun, the action in force and the belief.
    """

    def __init__(self, loop: TrackingLoop, trials: Trials) -> None:
        tracker = loop.tracker
        least, most = tracker.limits.bounds(tracker.spread.device)
        if ((least.isfinite() | most.isfinite()) & (tracker.weights == 0)).any():
            raise InputError(
                "This format cannot carry the solver, which alone keeps a limit on a reading that "
                "has no setpoint. Use --format mcu."
            )
        if tracker.model.lags.encoding.actions.choices is not None:
            raise InputError(
                "This format cannot carry a tracker of switched actions. Use --format mcu."
            )
        self.loop, self.size = loop, 1 + len(tracker.max_move) + loop.filter.size
        self.trades = [trade.clone() for trade in tracker.trades]  # Views do not export.
        self.gains = self._imitating(trials)

    def _terms(
        self, belief: Belief, wanted: Tensor, effects: Controls
    ) -> Float[Tensor, "point term"]:
        model, states = self.loop.filter.model, belief.states
        lags = model.lags
        unrest = (states - lags.at_rest(lags.seen(states), effects))[:, lags.readings :]
        errors = lags.wrapped(states[:, : lags.readings] - wanted)[:, self.loop.outputs]
        return torch.cat([errors, model.change(states, effects)[0] + belief.load, unrest], 1)

    def _imitating(self, trials: Trials) -> Float[Tensor, "term action"]:
        """By least squares on the solver's moves. One that met a bound may be exceeded."""
        loop, tracker, rows = self.loop, self.loop.tracker, []
        lags, (low, high) = tracker.model.lags, tracker.bounds

        def recorded(actions: Controls) -> Control:
            memory = loop.applied(loop.initial_state(actions), actions)

            def act(seen: States, wanted: Tensor) -> Controls:
                nonlocal memory, actions
                last, (actions, memory) = (
                    actions,
                    loop.advance(seen, loop.aimed(memory, wanted[:, loop.outputs])),
                )
                terms = self._terms(
                    loop.filter.unflattened(loop.parts(memory).belief), wanted, lags.effects(last)
                )
                room = (actions - last).abs() < 0.999 * tracker.max_move
                free = (
                    room
                    & (low + 1e-6 * (high - low) < actions)
                    & (actions < high - 1e-6 * (high - low))
                )
                rows.append(
                    (
                        terms,
                        lags.effects(actions) - lags.effects(last),
                        ~free,
                        (actions - (low + high) / 2).where(room, actions - last).sign(),
                    )
                )
                return actions

            return act

        trials.run(recorded, 1, perturbed(tracker.model))
        terms, moves, held, sides = map(torch.cat, zip(*rows, strict=True))
        scale = terms.square().mean(0).sqrt().clamp(min=1e-300)
        columns = zip(moves.T, (held * sides).T, strict=True)
        return (
            torch.stack([saturating_fit(terms / scale, *each) for each in columns], 1)
            / scale[:, None]
        )

    def advance(self, seen: States, setpoints: Tensor, memory: Memory) -> tuple[Controls, Memory]:
        loop, tracker, kalman = self.loop, self.loop.tracker, self.loop.filter
        model, lags, (low, high) = kalman.model, kalman.model.lags, tracker.bounds
        begun, last, kept = memory.split([1, len(low), kalman.size], 1)
        last = last.clamp(low, high)
        seen, effects = lags.wrapped(seen).clamp(*loop.observation_bounds), lags.effects(last)
        resting = lags.at_rest(seen, effects)
        load = -model.change(resting, effects)[0]
        first = kalman.start(
            resting, load, load.square() + (UNREST * model.gp.target_scale).square(), UNREST
        )
        expected = kalman.predict(kalman.unflattened(kept), effects)
        later = kalman.correct(kalman.rebased(expected, effects, seen, loop.jump), seen)
        kept = later.flattened().where(begun > 0, first.flattened())
        wanted = setpoints @ torch.ones_like(tracker.spread).diag()[loop.outputs]
        wanted = wanted.clamp(*loop.setpoint_bounds).clamp(*tracker.aims)
        effects = effects + self._terms(kalman.unflattened(kept), wanted, effects) @ self.gains
        shares = (effects - low) / (high - low)
        for trade in self.trades:
            shares = shares - trade * cancelled(shares.clamp(0, 1) - tracker.idle, trade)
        action = lags.causes(low + (high - low) * shares)
        action = action.clamp(last - tracker.max_move, last + tracker.max_move).clamp(low, high)
        return action, torch.cat([torch.ones_like(begun), action, kept], 1)

    def control(self, actions: Controls) -> Control:
        memory = torch.nn.functional.pad(actions, (1, self.loop.filter.size))

        def act(seen: States, wanted: Tensor) -> Controls:
            nonlocal memory
            chosen, memory = self.advance(seen, wanted[:, self.loop.outputs], memory)
            return chosen

        return act
