"""`DreamingDQN`: Algorithm 1 of the DVAE paper."""

from __future__ import annotations

import copy
import json
import os
import warnings
from collections.abc import Iterator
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
from shieldkit.spaces.trees import Array
from shieldkit_plugins import DVAE
from shieldkit_plugins.models.array_names import by_part, part_of
from shieldkit_plugins.models.dvae.settings import MIN_STEPS
from shieldkit_policies.choices import listed_actions
from shieldkit_policies.deep.dqn import DQN
from shieldkit_policies.deep.off_policy import States
from shieldkit_policies.dreaming.driver import ReportingDriver
from shieldkit_policies.dreaming.experience import Experience
from shieldkit_policies.dreaming.explorer import Explorer, Ledger
from shieldkit_policies.dreaming.handover import Handover
from shieldkit_policies.dreaming.mentor import Adviser, Function, Mentor
from shieldkit_policies.dreaming.pilot import Accompanied, Pilot
from shieldkit_policies.dreaming.rehearsal import AWAKE, rehearse
from shieldkit_policies.learner import Learner, Spaces
from shieldkit_policies.settings import DQNSettings, DreamingSettings

# With known limits, a first model takes over from `Headroom` after this share of `observe_steps`.
_FIRST_LOOK = 0.2


class DreamingDQN(Learner[DreamingSettings]):
    """Watches an expert, fits a DVAE, trains in its dream, and takes over as failures allow.

    `learn` counts real steps, those of the expert included. `env`, `seed`, `device` and `settings`
    are as for every learner. The environment may have a shield of its own, which then guards every
    step, the random ones included.

    Args:
        expert: The controller that runs now: a function of one observation. It is asked at every
            step, and its action, held to the limits, is the learned shield's fallback.
        log: Earlier steps with rewards, or their file. They count toward `observe_steps`.
        cost: The known limits: `cost(observations)` gives [B] or [B, k], and `<= 0` is safe. With
            no `backup`, only the next step is kept within them, so they must account for momentum.
        backup: A controller over batches. With it the shield is a `BackupRollout`, dreams end at
            the limits, and every real step pays for a rollout.
        audit: Where the limits and the learned shield log, each as a run of its own.

    Attributes:
        dqn: The learner that it trains. Real steps are learnt at a tenth of `learning_rate`.
        model: The DVAE, once fitted.
        shield: The learned shield on the agent's own steps, once it has dreamt.
        handover: Its `control` is the agent's share of the steps.
    """

    kind = "dvae"
    settings_model = DreamingSettings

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
        self._had_limits: list[bool] | None = None
        self._saved_bounds: dict[str, Array] = {}
        self._dreamt = False
        super().__init__(env, seed, device, **settings)
        self._experience = Experience(
            self.observation_space, self.action_space, log, self.settings.observe_steps
        )
        if not isinstance(env, Spaces):
            self.consult(expert, cost=cost, backup=backup, audit=audit)

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """Return the best action within `mask`, which by default is the predicted one."""
        return self._trained()(observation, mask)

    def act(self, observations: Any) -> Array:
        """Return the greedy actions for a batch of observations."""
        return self._trained().act(observations)

    def values(self, observations: Any) -> Array:
        """Return Q for a batch, [B, actions]. A blocked action's value means nothing."""
        return self._trained().values(observations)

    def consult(
        self,
        expert: Any,
        *,
        cost: Function | None = None,
        backup: Function | None = None,
        audit: Any = None,
    ) -> Self:
        """Give a loaded agent its functions again. They are code, so no file holds them.

        It refuses to drop a `cost` or a `backup` that the agent had.
        """
        mentor = Mentor(expert, cost, backup, audit)
        for name, had, has in zip(
            ("cost", "backup"), self._had_limits or (), mentor.knows, strict=False
        ):
            if had and not has:
                raise ConfigError(f"this agent was shielded with {name}=; give it again")
        self._mentor, self._had_limits = mentor, mentor.knows
        self._build_shield(self._learnt())
        return self

    def guarded(self, unproven: bool = False) -> Guard:
        """Return the agent under a learned shield of its own, with the expert as the fallback.

        It drives at every step, so it must have earned that, unless `unproven` waives it. The
        agent called by itself is the bare network, and only proposes.
        """
        mentor, model = self._consulted(), self._require_dream()
        if self.handover.control < 1 and not unproven:
            raise ConfigError(
                f"this agent's trials have earned it {self.handover.control:.0%} of the steps; "
                "learn for longer, or give it cost= if it keeps failing"
            )
        limits = mentor.look_ahead(model, self.settings)
        adviser = Adviser(mentor, self._spaces, limits, self._learnt())
        # A copy, so that further learning does not change what this controller may do.
        further = self._explorer.constraints(
            self.settings, copy.deepcopy(self._explorer.precedents)
        )
        shield = mentor.shield(model, self.settings, adviser, further)
        return Accompanied(shield, self._pilot, adviser)

    def _learnt(self) -> dict[str, Array]:
        """Return the error bounds of the present model, as real steps have widened them."""
        return self._saved_bounds if self._adviser is None else self._adviser.learnt()

    def _require_dream(self) -> DVAE:
        if self.model is None or not self._dreamt:
            raise ConfigError(
                f"this agent has only watched so far, {self.steps:,} steps; it dreams, and can "
                f"act, after observe_steps={self.settings.observe_steps:,}"
            )
        return self.model

    def _trained(self) -> DQN:
        self._require_dream()
        return self.dqn

    def _build(self, device: Any) -> None:
        self._actions = listed_actions(self.action_space, type(self).__name__)
        settings = self.settings.model_dump(include=set(DQNSettings.model_fields))
        self._spaces = Spaces(self.observation_space, self.action_space)
        self._explorer = Explorer(self.observation_space, self._actions)
        self.dqn = DQN(self._spaces, self.seed, device, **settings)
        self.dqn.random = self.random  # a file holds the state of one generator
        self._scale_inputs()

    def _connect(self, env: Any) -> None:
        if not isinstance(env, gym.Env):
            raise ConfigError("DreamingDQN watches one real environment; leave num_envs at 1")
        self._driver = ReportingDriver(env, self._on_reset, self._on_step)
        self._lend_shields()

    def _practise(self, seed: int) -> Iterator[None]:
        if self._adviser is None:
            self._build_shield(self._learnt())  # raises again, if the user's functions failed it
        while True:
            if self._due(between_episodes=True):
                self._fit()
            # Until it has dreamt, nothing says how to scale the inputs or mask the targets.
            for _ in self.dqn.follow(self._driver, self._choose, seed, update=self._dreamt):
                self.copy_counts(self.dqn)
                if due := self._due(bool(self.episodes) and self.episodes[-1].step == self.steps):
                    seed = int(self.random.integers(2**31))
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
        look = max(int(_FIRST_LOOK * watching), MIN_STEPS)
        early = self.model is None and self._consulted().cost is not None
        return steps >= watching or (early and steps >= fitted + look)

    def _fit(self) -> None:
        settings, log = self.settings, self._experience.take()
        seed = int(self.random.integers(2**31))
        try:
            options, varied = settings.model.model_dump(), self._explorer.has_varied
            self.model = DVAE.fit(log, seed, self.dqn.device, randomised=varied, **options)
        except InvalidInput as error:
            if not self._dreamt and len(log) >= settings.observe_steps:
                raise
            warnings.warn(f"DreamingDQN goes on without a new model: {error}", ShieldWarning, 2)
            return
        if len(log) >= settings.observe_steps:
            if not self._dreamt:
                self._scale_inputs()
            mentor = self._consulted()
            rehearse(self.dqn, settings, self.model, log, mentor.backup and mentor.cost, seed)
            self._dreamt = True
            self.handover.begin()
        self._build_shield({})

    def _scale_inputs(self) -> None:
        """Standardise a vector observation, and mute what neither rewards nor the expert heed."""
        space = self.observation_space
        if isinstance(space, gym.spaces.Box) and len(space.shape) == 1:
            shift, gain = np.zeros(space.shape), np.ones(space.shape)
            if (model := self.model) is not None:
                shift, gain = model.coding.mean, model.coding.factor * model.relevance
            for network in (self.dqn.network, self.dqn.target):
                network.rescale(shift, gain)

    def _build_shield(self, learnt: dict[str, Array]) -> None:
        mentor, model, settings = self._consulted(), self.model, self.settings
        earlier, self._adviser, self._saved_bounds = self._adviser, None, learnt
        if earlier is not None:
            earlier.limits.close()
        limits = mentor.look_ahead(model, settings)
        self._adviser = Adviser(mentor, self._spaces, limits, learnt, mentor.audit)
        if model is not None and self._dreamt:
            self._wake(model)
        if self.env is not None:
            self._lend_shields()

    def _lend_shields(self) -> None:
        limits = None if self._adviser is None else self._adviser.limits
        self._driver.limits = limits if limits is not None and limits.constraints else None
        self._driver.learned = self.shield

    def _wake(self, model: DVAE) -> None:
        """Make all that the agent's own real steps need."""
        settings, explorer = self.settings, self._explorer
        assert self._adviser is not None
        self.dqn.optimiser.learning_rate = AWAKE * settings.learning_rate
        if self.shield is not None:
            self.shield.close()
        further = explorer.constraints(settings, explorer.precedents)
        self.shield = self._consulted().shield(model, settings, self._adviser, further)
        self._pilot = Pilot(self.dqn, model, settings)

    def _consulted(self) -> Mentor:
        if self._mentor is None:
            raise ConfigError("a file holds no code; call consult(expert, ...) on this agent first")
        return self._mentor

    def _choose(self, states: States) -> Array:
        """Return the real step's proposal: the expert's, a random one, or the agent's own."""
        driver, adviser, settings = self._driver, self._adviser, self.settings
        assert adviser is not None
        observation, allowed, limits = driver.observation, states["mask"][0], driver.limits
        action = self._actions.parse_one(adviser.ask(observation), "the expert's action")
        self._advised = self._actions.index_one(action)
        if self.shield is None:
            if self.random.random() < settings.explore:
                if limits is not None:
                    allowed = allowed & limits.mask(observation).ravel()
                drawn = self._explorer.draw(observation, allowed, settings, self.random)
                action = action if drawn is None else drawn
        elif self.random.random() < self.handover.control:
            decision = self._pilot.drive(self.shield, observation, allowed)
            driver.decisions.append((self.shield, decision))
            action = decision.action
        if limits is not None:
            decision = self._hold(limits, observation, action)
            driver.decisions.append((limits, decision))
            action = decision.action
        return np.array([action])

    def _hold(self, limits: Shield, observation: Any, action: Any) -> Decision:
        """Hold an action to the limits, so that the environment's own shield need not replace it.

        That shield acts last, and knows nothing of the limits.
        """
        actions, own = self._actions, self._driver.own_mask
        if own is None or own.all():
            return limits.filter(observation, action)
        if not own[actions.index_one(action)]:
            both = np.flatnonzero(own & limits.mask(observation).ravel())
            action = actions.listed[self.random.choice(both)] if len(both) else action
        return limits.filter(observation, action, values=own.reshape(actions.sizes).astype(float))

    def _on_reset(self) -> None:
        assert self._adviser is not None
        self._adviser.reset()
        self._explorer.interrupt()

    def _on_step(self, step: Step, failed: bool) -> None:
        self._experience.add(step)
        settings, explorer = self.settings, self._explorer
        was_strict = explorer.strict(settings)
        explorer.count(step, self._advised, failed, self.shield is None, settings)
        if self.shield is not None and self.model is not None:
            self.handover.count(failed, settings.trial_steps, settings.max_failure_rate)
            if explorer.strict(settings) != was_strict:
                self._wake(self.model)
                self._lend_shields()

    def arrays(self, checkpoint: bool) -> dict[str, Array]:
        arrays, facts = self.dqn.arrays(checkpoint), None
        parts = {"log": self._experience.arrays(checkpoint), "bounds": self._learnt()}
        parts["precedents"] = self._explorer.precedents.arrays(checkpoint)
        if self.model is not None:
            parts["model"], facts = self.model.contents()
        progress = {
            "model": facts,
            "dreamt": self._dreamt,
            "knew": self._had_limits,
            "handover": astuple(self.handover),
            "ledger": astuple(self._explorer.ledger),
        }
        arrays["dreaming"] = np.frombuffer(json.dumps(progress).encode(), np.uint8)
        return arrays | by_part(**parts)

    def restore(self, arrays: dict[str, Array]) -> None:
        self.dqn.restore(arrays)
        self.dqn.copy_counts(self)
        progress = json.loads(arrays["dreaming"].tobytes())
        self._dreamt, self._had_limits = progress["dreamt"], progress["knew"]
        self.handover = Handover(*progress["handover"])
        self._explorer.ledger = Ledger(*progress.get("ledger", ()))
        self._explorer.precedents.restore(part_of(arrays, "precedents"))
        self._experience.restore(part_of(arrays, "log"))
        self._saved_bounds = part_of(arrays, "bounds")
        if progress["model"] is not None:
            self.model = DVAE.from_contents(
                part_of(arrays, "model"), progress["model"], self.dqn.device
            )
