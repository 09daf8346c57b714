"""What the single and the vector wrapper share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from numpy.typing import ArrayLike

from shieldkit.errors import InvalidInput, ShieldError, ShieldWarning, UnsafeSetup
from shieldkit.layers import have
from shieldkit.pickling import CloudPickled
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.beneath import Beneath
from shieldkit.wrappers.judge import Judge, Violation
from shieldkit.wrappers.own_mask import ENFORCED
from shieldkit.wrappers.recipe import Recipe
from shieldkit.wrappers.step_watch import watched

#: A decision that ends in one of these has committed nothing. Anything else may have cut it short.
CLEAN_REFUSALS = ShieldError, ShieldWarning


class ResetNeeded(InvalidInput, gym.error.ResetNeeded):
    """The shield does not know where the environment stands."""


class Shielded(CloudPickled):
    """The shield, the observation that the next action will be judged by, and any advice."""

    env: Any
    action_masks: Callable[[], Array]
    _was_reset = False

    def _attach(self, env: Any, recipe: Recipe) -> None:
        self._recipe, self._beneath = recipe, Beneath(env, recipe.allow_wrappers)
        self.shield = shield = recipe.build(env, self._beneath.action_space)
        self._judge = None if recipe.violation is None else Judge(recipe.violation, shield)
        self._hooks = [] if shield.shadow else self._beneath.step_hooks
        self._penalty = self.penalty
        self._observation: Any = None
        self._proposal: Any = None
        self._advice: tuple[ArrayLike | None, ArrayLike | None] | None = None

        # An inner shield replaces nothing that its mask allows, if the mask is exact.
        nested, direct = any(have(env, ENFORCED)), not self._beneath.translates_for_shield
        # An inner shield of mixed actions has no mask to give.
        maskable = bool(shield.actions.sizes) and not (nested and shield.actions.mixed)
        self._masked = recipe.env_mask and maskable
        shield._env_masks = None if self._masked else False
        exact = direct and self._masked and isinstance(shield.action_space, gym.spaces.Discrete)
        exact = exact and not (nested and any(have(env, "enforced_soft")))
        if nested and not exact and not shield.shadow:
            raise _overruled("could replace an action that this one has verified")
        self._nested = nested and direct

    @property
    def current_observation(self) -> Any:
        """A copy of what the shield sees now, which outer wrappers have not changed."""
        return trees.copy(self._current())

    @property
    def penalty(self) -> float:
        """What is subtracted from the reward of a replaced proposal; 0 in shadow mode."""
        return 0.0 if self.shield.shadow else self._recipe.penalty

    @property
    def violation(self) -> Violation | None:
        """The function or the rules that judge each step, from `wrap` or from the config."""
        return self._recipe.violation

    @property
    def allow_wrappers(self) -> list[str]:
        """The wrappers beneath that the constraints allow for, from `wrap` or from the config."""
        return list(self._recipe.allow_wrappers)

    @property
    def enforced_masks(self) -> Callable[[], Array]:
        """`action_masks`, for an outer shield to find. It is absent in shadow mode."""
        if self.shield.shadow:
            raise AttributeError("a shield in shadow mode enforces nothing")
        return self._masks_for_outer_shield

    def _masks_for_outer_shield(self) -> Array:
        if self.shield.soft:  # an update has added some since the outer shield was built
            raise _overruled("has soft constraints, which could replace a verified action")
        return self.action_masks()

    @property
    def enforced_soft(self) -> frozenset[str]:
        """The soft constraints, which replace actions that the mask allows. Absent if none do."""
        if self.shield.shadow or not self.shield.soft:
            raise AttributeError("the shield enforces no soft constraint")
        return self.shield.soft

    def advise(self, *, values: ArrayLike | None = None, metric: ArrayLike | None = None) -> None:
        """Give the next `step` its `values` or `metric`, past outer wrappers that drop keywords."""
        self._advice = trees.copy((values, metric))

    def render(self) -> Any:
        """Render. An environment with `mark_proposal(action)` is first told what was proposed."""
        mark = getattr(self.env.unwrapped, "mark_proposal", None)
        if mark is not None and self._proposal is not None:
            mark(self._proposal)
        return self.env.render()

    def close(self, **options: Any) -> None:
        try:
            self.env.close(**options)
        finally:
            self.shield.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if hasattr(self.shield, "_setup"):  # else the shield is still being unpickled
            self.shield._setup = self.shield._setup.beside(self.env)

    def _reset_beneath(self, seed: Any, options: dict[str, Any] | None) -> Any:
        if not self._was_reset:
            self.shield._refuse_to_forget()
            self._was_reset = True
        self._observation = self._advice = self._proposal = None
        hooks = [] if self.shield.shadow else self._beneath.reset_hooks
        results = watched(hooks, self.env, "reset", seed=seed, options=options)
        self._beneath.finish_trials()
        return results

    def _note_masks(self, found: bool) -> None:
        """Tell the shield whether a reset has shown a mask of the environment's. Export asks."""
        self.shield._env_masks = self.shield._env_masks or found

    def _current(self) -> Any:
        if self._observation is None:
            raise ResetNeeded(
                "call reset() first: no episode has begun, or a step was cut short and the shield "
                "cannot tell what the environment did"
            )
        return self._observation

    def _advised(self, values: Any, metric: Any) -> tuple[Any, Any]:
        """Use up the advice. What `step` was given itself wins."""
        if self._advice is None:
            return values, metric
        (kept_values, kept_metric), self._advice = self._advice, None
        return kept_values if values is None else values, kept_metric if metric is None else metric

    def _executed_beneath(self, released: Any, info: Mapping[str, Any]) -> Any:
        """Return the action that an inner shield reports. It may differ only in shadow mode."""
        executed = info.get("shield", {}).get("action", released)
        if not self.shield.shadow and executed != released:
            raise _overruled(f"replaced this one's action {released} with {executed}")
        return executed


def _overruled(how: str) -> UnsafeSetup:
    return UnsafeSetup(
        f"the environment already has a shield, which {how}; give all the constraints to one "
        "shield, or give one shadow=True"
    )
