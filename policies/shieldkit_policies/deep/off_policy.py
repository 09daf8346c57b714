"""The loop that the deep learners share: act, store, replay, and keep a target network."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from shieldkit import ConfigError, NotANumber
from shieldkit.spaces.devices import torch_device
from shieldkit.spaces.tensors import sent
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.array_names import by_part, part_of
from shieldkit_plugins.models.fitting.optimiser import Adam
from shieldkit_policies.deep.drivers import Driver, Move, driver_for
from shieldkit_policies.deep.networks import Network, seeded_weights
from shieldkit_policies.deep.replay import Replay, Sample
from shieldkit_policies.episodes import Episode
from shieldkit_policies.learner import Learner
from shieldkit_policies.settings import DeepSettings

S = TypeVar("S", bound=DeepSettings)
#: A batch of states by replay column: `features`, and what the shield said of them.
States = dict[str, Array]
_LOSSES: dict[str, Any] = {
    "squared": torch.nn.functional.mse_loss,
    "huber": torch.nn.functional.huber_loss,
}


class OffPolicyLearner(Learner[S]):
    """Learns from a replay of the actions that were really executed.

    Attributes:
        network: The network that is trained.
        target: Its copy, renewed every `target_every` updates, which values successors.
        optimiser: Its `learning_rate` may be changed between updates.
        replay: The memory.
        updates: The gradient steps so far.
    """

    network: Network
    target: Network
    optimiser: Adam

    def update(self) -> None:
        """Take one gradient step on a batch from the replay."""
        settings = self.settings
        progress = min(1.0, self.steps / settings.importance_steps)
        importance = settings.importance_exponent + (1 - settings.importance_exponent) * progress
        sample = self.replay.sample(settings.batch_size, settings.n_step, self.random, importance)
        values, targets, auxiliary = self._estimates(sample)
        measure = _LOSSES[settings.loss]
        if sample.weights is None:
            loss = measure(values, targets)
        else:
            loss = (
                measure(values, targets, reduction="none") * self._tensor(sample.weights)
            ).mean()
        self.optimiser.descend(loss if auxiliary is None else loss + auxiliary)
        if self.replay.priorities is not None:
            self.replay.priorities.update(sample.slots, (targets - values).numpy(force=True))
        self.updates += 1
        if not self.updates % settings.target_every:
            self.target.load_state_dict(self.network.state_dict())

    @abstractmethod
    def _outputs(self) -> int:
        """Return how many numbers the network gives, or refuse the action space."""

    @abstractmethod
    def _ask_shield(self, inputs: Array, terminated: Array) -> States:
        """Return what must be stored now of the shield's view of the current states."""

    @abstractmethod
    def _explore(self, states: States) -> Array:
        """Return the proposals for all rows."""

    @abstractmethod
    def _remember(self, slots: Array, executed: Array) -> Array:
        """Return the executed actions as the replay is to hold them."""

    @abstractmethod
    def _estimates(self, sample: Sample) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the sampled actions' values, their targets, and any further loss."""

    def _build(self, device: Any) -> None:
        settings = self.settings
        self.device = torch_device(device)
        with seeded_weights(self.seed):
            network = Network(
                self.observation_space, settings.hidden, self._outputs(), settings.encoder
            )
        self.network = network.to(self.device)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.optimiser = Adam(
            self.network.parameters(), settings.learning_rate, settings.max_gradient_norm
        )
        exponent = settings.priority_exponent if settings.prioritised else None
        self.replay = Replay(settings.replay_size, settings.discount, exponent)
        self.updates = 0
        self._unpaid = 0.0  # steps for which no update has been made yet

    def _connect(self, env: Any) -> None:
        driver = driver_for(env)
        if self.replay.capacity < 4 * driver.size:
            raise ConfigError(
                f"replay_size must be at least {4 * driver.size:,} for {driver.size:,} environments"
            )
        self._driver = driver

    def _practise(self, seed: int) -> Iterator[None]:
        return self.follow(self._driver, self._explore, seed)

    def follow(
        self, driver: Driver, choose: Callable[[States], Array], seed: int, update: bool = True
    ) -> Iterator[None]:
        """Reset, and then step for ever by `choose`'s proposals, yielding after each step.

        The steps are counted and stored, and with `update` the network is trained as they come.
        """
        self._driver, replay, settings = driver, self.replay, self.settings
        nowhere = np.zeros(driver.size, bool)
        # Each row's running length, return, violations, interventions and restricted steps.
        running = np.zeros((5, driver.size))
        states = self._states(driver.reset(seed), nowhere)
        slots = replay.add(states)
        while True:
            move = driver.step(choose(states))
            self._count(move, self._restricted(states), running)
            states = self._states(move.reached, move.terminated)
            before, slots = slots, replay.add(states)
            kept = move.taken
            if driver.shielded and driver.forgets:
                # Nobody can say what was safe after a truncation, so that step teaches nothing.
                kept = kept & (move.terminated | ~move.ended)
            rows = slice(None) if np.count_nonzero(kept) == driver.size else np.flatnonzero(kept)
            actions = self._remember(before[rows], move.executed[rows])
            replay.link(
                before[rows], actions, move.rewards[rows], move.terminated[rows], slots[rows]
            )
            if np.count_nonzero(move.ended):
                self._finish(move, running)
                if (observations := driver.restart(move.ended)) is not None:
                    states = self._states(observations, nowhere)
                    slots[move.ended] = replay.add({k: v[move.ended] for k, v in states.items()})
            if replay.transitions >= min(settings.warmup, replay.capacity // 4):
                self._unpaid += np.count_nonzero(move.taken)
                while self._unpaid >= settings.train_every:
                    self._unpaid -= settings.train_every
                    if update:
                        self.update()
            yield

    def _states(self, observations: Any, terminated: Array) -> States:
        inputs = self.network.features(observations)
        if inputs.dtype.kind == "f" and not np.isfinite(inputs).all():
            # A terminal state's value is multiplied by 0, which only a finite one survives.
            inputs[terminated] = 0
            if not np.isfinite(inputs).all():
                raise NotANumber(f"an observation is not finite at step {self.steps:,}")
        return {"features": inputs, **self._ask_shield(inputs, terminated)}

    def _restricted(self, states: States) -> Array | None:
        """Return in which rows the shield ruled an action out beforehand."""
        return None

    def _count(self, move: Move, restricted: Array | None, running: Array) -> None:
        if not math.isfinite(move.rewards.sum()):
            raise NotANumber(f"the environment paid {move.rewards.sum()} at step {self.steps:,}")
        self.steps += int(np.count_nonzero(move.taken))
        running[0] += move.taken
        running[1] += move.rewards
        if move.violations is not None:
            running[2] += move.violations
            self.violations = (self.violations or 0) + int(np.count_nonzero(move.violations))
        if replaced := int(np.count_nonzero(move.replaced)):
            running[3] += move.replaced
            self.interventions += replaced
        if restricted is not None:
            running[4] += restricted & move.taken
            self.restricted += int(np.count_nonzero(restricted & move.taken))

    def _finish(self, move: Move, running: Array) -> None:
        for row in np.flatnonzero(move.ended).tolist():
            length, total, *counts = running[:, row].tolist()
            terminated = bool(move.terminated[row])
            self.episodes.append(
                Episode(self.steps, int(length), total, terminated, *map(int, counts))
            )
        running[:, move.ended] = 0

    def _tensor(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else sent(tensor, self.device)

    def _predict(self, inputs: Array, target: bool = False) -> Array:
        """Return the outputs of the network, or of its target, for a batch of features."""
        network = self.target if target else self.network
        with torch.no_grad():
            return network.forward(self._tensor(inputs)).numpy(force=True)

    def _predict_all(self, passes: list[tuple[Network, Tensor]]) -> list[Array]:
        """Return several networks' outputs for batches of one size, waiting for a GPU just once."""
        with torch.no_grad():
            outputs = [network.forward(batch) for network, batch in passes]
        if self.device.type == "cpu":
            return [output.numpy() for output in outputs]
        return list(torch.stack(outputs).numpy(force=True))

    def _inputs_for(self, observation: Any) -> Array:
        return self.network.features(self._validator.lift(self._checked(observation)))

    def arrays(self, checkpoint: bool) -> dict[str, Array]:
        parts = {"network": _weights(self.network)}
        if checkpoint:
            parts["target"] = _weights(self.target)
            parts["optimiser"] = self.optimiser.arrays()
            parts["replay"] = self.replay.arrays()
        counts = {"updates": np.array(self.updates), "unpaid": np.array(self._unpaid)}
        return by_part(**parts) | counts

    def restore(self, arrays: dict[str, Array]) -> None:
        part = partial(part_of, arrays)
        self.updates, self._unpaid = int(arrays["updates"]), float(arrays["unpaid"])
        pairs = (self.network, part("network")), (self.target, part("target") or part("network"))
        for network, weights in pairs:
            network.load_state_dict({name: torch.from_numpy(a) for name, a in weights.items()})
        if part("replay"):
            self.optimiser.restore(part("optimiser"))
            self.replay.restore(part("replay"))


def _weights(network: Network) -> dict[str, Array]:
    return {name: tensor.numpy(force=True) for name, tensor in network.state_dict().items()}
