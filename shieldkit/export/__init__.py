"""Exporting a shield as C99, for machines with no Python."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from shieldkit.errors import ConfigError
from shieldkit.spaces.numbers import show

if TYPE_CHECKING:
    from shieldkit.shield import Shield

__all__ = ["export"]

NO_LOG = "the audit log: C keeps none; accept that with --no-log, or no_log=True"
_NO_CLOCK = "the deadline: C has no clock; leave it out, and bound the search by SHIELD_BUDGET"
_NO_MASK = (
    "the environment's own action mask: C is not given it; state it as a constraint, and set "
    "env_mask to false"
)
_UNSEEN = (
    "the shield yet: its environment may have an action mask, which C would not be given; call "
    "env.reset() first, or wrap it with env_mask=False"
)


def export(
    shield: Shield, folder: str | os.PathLike[str], *, name: str = "shield", no_log: bool = False
) -> list[Path]:
    """Write a shield's header, source, self-test and README into a folder. Return their paths.

    It needs no compiler, and never steps the environment. It replaces only files that an export
    wrote. The C starts as a new episode does, with the parameters that the shield has now. The
    shield itself is left as it was.

    Args:
        shield: The shield. For a wrapper's `env.shield` on discrete actions, call `env.reset()`
            first, which shows whether the environment has a mask.
        folder: Where to write. It is made if it does not exist.
        name: Replaces `shield` in the name of each file and symbol, so that one program can hold
            several shields.
        no_log: Accepts that the C keeps no audit log. Without it, a shield with a log is refused.

    Raises:
        ConfigError: Part of the shield cannot be exported. It names each such part, and why.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Box
        >>> from shieldkit.export import export
        >>> plant = Box(0, 100, (1,)), Box(-50, 50, (1,))
        >>> shield = sk.Shield(*plant, [sk.rule("power <= 20")], action_names=["power"])
        >>> [path.name for path in export(shield, "firmware")]
        ['shield.h', 'shield.c', 'shield_test.c', 'README.md']
    """
    # These load CasADi and numba, which a constraint that only imports `offers` does not need.
    from shieldkit.export import folder as written
    from shieldkit.export.plan import Plan
    from shieldkit.export.recording import record
    from shieldkit.shield import Shield

    if not isinstance(shield, Shield):
        raise ConfigError(f"export needs a Shield, such as env.shield; received {show(shield)}")
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,23}", name)):
        raise ConfigError(
            f"an export's name must be a lower-case letter, then at most 23 of them, digits and _; "
            f"received {show(name)}"
        )
    gate = shield._gate
    with gate.lock:
        refusals = [NO_LOG] * (gate.log is not None and not no_log)
        refusals += [_NO_CLOCK] * (shield.deadline is not None)
        refusals += {None: [_UNSEEN], True: [_NO_MASK], False: []}[shield._env_masks]
        plan = Plan(gate.blueprint, gate.standing.clock.seed, refusals)
        texts = written.render(plan, record(plan, gate.blueprint), name)
    return written.write(Path(folder).expanduser(), texts)
