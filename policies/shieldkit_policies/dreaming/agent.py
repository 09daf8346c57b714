"""`DreamingDQN`: Algorithm 1 of the DVAE paper."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import astuple
from typing import Any, Self

import gymnasium as gym
import numpy as np

from shieldkit import (
    ConfigError,
    Decision,
    Guard,
    InvalidInput,
    Shield,
    ShieldWarning,
    Step,
    Transitions,
)
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array
from shieldkit_plugins import DVAE, Curiosity, RiskDirected, UnseenActions
from shieldkit_plugins.models.dvae.model import part_of
from shieldkit_policies.deep.dqn import DQN
from shieldkit_policies.deep.drivers import Move
from shieldkit_policies.deep.off_policy import States
from shieldkit_policies.dreaming.experience import Experience
from shieldkit_policies.dreaming.handover import Handover
from shieldkit_policies.dreaming.mentor import Adviser, Function, Mentor
from shieldkit_policies.dreaming.rehearsal import AWAKE, rehearse
from shieldkit_policies.dreaming.witness import Witness
from shieldkit_policies.learner import Spaces
from shieldkit_policies.settings import DreamingSettings

# With known limits, a first model guards the exploration after this share of `observe_steps`.
_FIRST_LOOK = 0.2


class DreamingDQN(DQN):
    """Watches an expert, fits a DVAE, trains in its dream, and takes over as failures allow.

    `learn` counts real steps, those of the expert included. Whenever they have doubled, the model
    is fitted again and the agent dreams again.

    Args:
        expert: The controller that runs now: a function of one observation. It is asked at every
            step, and its action, held to the limits, is the learned shield's fallback.
        log: Earlier steps of the expert, or their file. They count toward `observe_steps`.
        cost: The known limits: `cost(observations)` gives [B] or [B, k], and `<= 0` is safe. The
            shield then keeps the model's next observation within them.
        backup: A controller over batches. With it the shield looks `look_ahead` steps further.
        audit: Where the learned shield logs.

    Attributes:
        model: The DVAE, once fitted.
        shield: The learned shield on the agent's own steps, once it has dreamt.
        handover: Its `control` is the agent's share of the steps.
    """

    kind = "dvae"
    settings_model = DreamingSettings
    settings: DreamingSettings

    def __init__(
        self,
        env: Any,
        seed: int = 0,
        device: Any = "auto",
        *,
        expert: Function | None = None,
        log: Transitions | str | os.PathLike[str] | None = None,
        cost: Function | None = None,
        backup: Function | None = None,
        audit: Any = None,
        **settings: Any,
    ) -> None:
        self.model: DVAE | None = None
        self.shield: Shield | None = None
        self.handover = Handover()
        self._mentor: Mentor | None = None
        self._adviser: Adviser | None = None
        self._decision: Decision | None = None
        self._knew: list[bool] | None = None
        self._dreamt = False
        super().__init__(env, seed, device, **settings)
        self._experience = Experience(self.observation_space, self.action_space, log)
        self._experience.require_room(self.settings.observe_steps)
        if not isinstance(env, Spaces):
            self.consult(expert, cost=cost, backup=backup, audit=audit)

    def consult(
        self,
        expert: Any,
        *,
        cost: Function | None = None,
        backup: Function | None = None,
        audit: Any = None,
    ) -> Self:
        """Give a loaded agent its functions again. They are code, so no file holds them."""
        mentor = Mentor(expert, cost, backup, audit)
        for name, had, has in zip(("cost", "backup"), self._knew or (), mentor.knows, strict=False):
            if had and not has:
                raise ConfigError(f"this agent was shielded with {name}=; give it again")
        self._mentor, self._knew = mentor, mentor.knows
        self._raise_shield()
        return self

    def guarded(self, unproven: bool = False) -> Guard:
        """Return the agent under a learned shield of its own, with the expert as the fallback.

        It drives at every step, so it must have earned that, unless `unproven` waives it.
        """
        mentor, model = self._consulted(), self._require_dream()
        if self.handover.control < 1 and not unproven:
            raise ConfigError(
                f"this agent's trials have earned it {self.handover.control:.0%} of the steps; "
                "learn for longer, or give it cost= if it keeps failing"
            )
        adviser = Adviser(mentor, model, self.settings)
        shield = mentor.shield(model, self.settings, adviser)
        return shield.guard(_Pilot(self._practised, adviser, mentor.reset))

    def _require_dream(self) -> DVAE:
        if self.model is None or not self._dreamt:
            raise ConfigError(
                f"this agent has only watched so far, {self.steps:,} steps; it dreams, and can "
                f"act, after observe_steps={self.settings.observe_steps:,}"
            )
        return self.model

    def _predict(self, inputs: Array) -> Array:
        self._require_dream()
        return super()._predict(inputs)

    def update(self) -> None:
        if self._dreamt:  # until then, nothing says how to scale the inputs or mask the targets
            super().update()

    def _build(self, device: Any) -> None:
        super()._build(device)
        self._scale_inputs()

    def _connect(self, env: Any) -> None:
        if not isinstance(env, gym.Env):
            raise ConfigError("DreamingDQN watches one real environment; leave num_envs at 1")
        self._witness = Witness(env, self._on_reset, self._on_step)
        super()._connect(self._witness)

    def _practise(self, seed: int) -> Iterator[None]:
        if self._adviser is None:
            self._raise_shield()  # raises again, if the user's functions failed it before
        while True:
            if self._due(between_episodes=True):
                self._fit()
            for _ in super()._practise(seed):
                if due := self._due(bool(self.episodes) and self.episodes[-1].step == self.steps):
                    seed = int(self._random.integers(2**31))
                    if not self._dreamt:  # at once, in case this is the last step asked for
                        self._fit()
                yield
                if due:
                    break

    def _due(self, between_episodes: bool) -> bool:
        """Return whether to fit a model now."""
        steps, fitted = len(self._experience), self._experience.fitted
        watching = self.settings.observe_steps
        if self._dreamt:  # a refit waits a while for the episode to end
            return steps >= (2 if between_episodes else 2.5) * fitted
        look = int(_FIRST_LOOK * watching)
        early = self.model is None and self._consulted().cost is not None and look >= 1000
        return steps >= watching or (early and steps >= fitted + look)

    def _fit(self) -> None:
        settings, log = self.settings, self._experience.take()
        seed = int(self._random.integers(2**31))
        try:
            self.model = DVAE.fit(log, seed, self.device, **settings.model.model_dump())
        except InvalidInput as error:
            if not self._dreamt and len(log) >= settings.observe_steps:
                raise
            warnings.warn(f"DreamingDQN goes on without a new model: {error}", ShieldWarning, 2)
            return
        if len(log) >= settings.observe_steps:
            if not self._dreamt:
                self._scale_inputs()
            mentor = self._consulted()
            rehearse(self, settings, self.model, log, mentor.backup and mentor.cost, seed)
            self._dreamt = self._was_masked = True
            self.handover.begin()
        self._raise_shield()

    def _scale_inputs(self) -> None:
        """Standardise a vector observation, and mute what neither rewards nor the expert heed."""
        space = self.observation_space
        if isinstance(space, gym.spaces.Box) and len(space.shape) == 1:
            shift, gain = np.zeros(space.shape), np.ones(space.shape)
            if (model := self.model) is not None:
                shift, gain = model.coding.mean, model.coding.factor * model.relevance
            for network in (self.network, self.target):
                network.rescale(shift, gain)

    def _raise_shield(self) -> None:
        mentor, model, settings = self._consulted(), self.model, self.settings
        if model is None:
            return
        self._adviser = Adviser(mentor, model, settings)
        if not self._dreamt:
            return
        self.optimiser.learning_rate = AWAKE * settings.learning_rate
        if self.shield is not None:
            self.shield.close()
        self.shield = mentor.shield(model, settings, self._adviser)
        self._habits = UnseenActions(model, settings.share)
        self._scorers = (
            RiskDirected(model, settings.preset, self.values),
            Curiosity(model, settings.preset),
        )

    def _consulted(self) -> Mentor:
        if self._mentor is None:
            raise ConfigError("a file holds no code; call consult(expert, ...) on this agent first")
        return self._mentor

    def _states(self, observations: Any, terminated: Array) -> States:
        states = super()._states(observations, terminated)
        if self.shield is not None and not terminated[0]:
            states["mask"] = states["mask"] & self.shield.mask(self._witness.observation).ravel()
        return states

    def _explore(self, states: States) -> Array:
        observation, allowed = self._witness.observation, states["mask"][0]
        adviser, self._decision = self._adviser, None
        advice = (self._consulted().advice if adviser is None else adviser.ask)(observation)
        action = self._actions.parse_one(advice, "the expert's action")
        if self.shield is None or adviser is None:
            if self._random.random() < self.settings.explore:
                if adviser is not None:
                    allowed = allowed & adviser.limits.mask(observation).ravel()
                if allowed.any():
                    action = self._actions.listed[self._random.choice(np.flatnonzero(allowed))]
        elif self._random.random() < self.handover.control:
            self._decision = self._drive(self.shield, observation, allowed)
            action = self._decision.action
        elif not allowed[self._actions.index_one(action)]:
            action = adviser.checked(observation)
        return np.array([action])

    def _count(self, move: Move, restricted: Array | None, running: Array) -> None:
        if self._decision is not None and self._decision.status:
            move = move._replace(replaced=np.ones(1, bool))
        super()._count(move, restricted, running)

    def _practised(self, observation: Any) -> Any:
        """Return the best action that the dream allowed. The others' values are untrained."""
        return self(observation, self._habits.cost_all(self._validator.lift(observation))[0] <= 0)

    def _drive(self, shield: Shield, observation: Any, allowed: Array) -> Decision:
        """Return the allowed action of highest utility, where π is 1 for the agent's own choice.

        If that is blocked, π goes to a random allowed one. Always taking the second best could
        leave the agent waiting for ever in front of something that is waiting for it.
        """
        actions, index = self._actions, np.flatnonzero(allowed)
        proposal = self._practised(observation)
        utility, wanted = np.where(allowed, 0.0, -np.inf), actions.index_one(proposal)
        if len(index) > 1:
            wanders = not allowed[wanted] or self._random.random() < self.settings.epsilon
            chosen = self._random.choice(index) if wanders else wanted
            batch = trees.take(self._validator.lift(observation), np.zeros_like(index))
            risks = sum(scorer.score(batch, actions.every[index], {}) for scorer in self._scorers)
            utility[index] = (1 - self._scorers[0].preset.aversion) * (index == chosen) - risks
            if allowed[wanted]:
                proposal = actions.listed[utility.argmax()]
        return shield.filter(observation, proposal, values=utility.reshape(actions.sizes))

    def _on_reset(self) -> None:
        self._consulted().reset()
        if self.shield is not None:
            self.shield.reset()

    def _on_step(self, step: Step, failed: bool) -> None:
        self._experience.add(step)
        if self.shield is not None:
            settings = self.settings
            self.handover.count(failed, settings.trial_steps, settings.max_failure_rate)
            # The environment's own shield may have replaced the action, and that is no drift.
            if self._decision is not None and np.array_equal(self._decision.action, step.action):
                done = step.terminated or step.truncated
                self.shield.observe(step.next_observation, step.reward, done)

    def _arrays(self, checkpoint: bool) -> dict[str, Array]:
        arrays, facts = super()._arrays(checkpoint), None
        parts = {"log": self._experience.arrays(checkpoint)}
        if self.model is not None:
            parts["model"], facts = self.model.contents()
        progress = {
            "model": facts,
            "dreamt": self._dreamt,
            "knew": self._knew,
            "handover": astuple(self.handover),
        }
        arrays["dreaming"] = np.frombuffer(json.dumps(progress).encode(), np.uint8)
        return arrays | {f"{p}.{name}": a for p, some in parts.items() for name, a in some.items()}

    def _restore(self, arrays: dict[str, Array]) -> None:
        super()._restore(arrays)
        progress = json.loads(arrays["dreaming"].tobytes())
        self._dreamt, self._knew = progress["dreamt"], progress["knew"]
        self.handover = Handover(*progress["handover"])
        self._experience.restore(part_of(arrays, "log"))
        if progress["model"] is not None:
            self.model = DVAE.from_contents(
                part_of(arrays, "model"), progress["model"], self.device
            )


class _Pilot:
    """The trained agent, with the expert kept up to date in case it is needed."""

    def __init__(self, agent: Function, adviser: Adviser, reset: Callable[[], None]) -> None:
        self._agent, self._adviser, self.reset = agent, adviser, reset

    def __call__(self, observation: Any) -> Any:
        self._adviser.ask(observation)
        return self._agent(observation)
