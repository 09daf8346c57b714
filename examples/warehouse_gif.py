"""Draws docs/images/warehouse.gif: one reckless fleet, bare and shielded, side by side."""

from pathlib import Path

import gymnasium as gym
from PIL import Image, ImageDraw, ImageFont

import shieldkit as sk
from shieldkit.envs.warehouse import Racer
from shieldkit.envs.warehouse.rendering import COLOURS
from shieldkit.files import atomic_write
from shieldkit.rollout import rollout
from shieldkit_plugins import Clearance

SIDE, MARGIN, CAPTION = 352, 12, 34
OPTIONS = {"size": 11, "taxis": 8, "layout": "aisle", "on_crash": "continue"}


def panels(shield, steps):
    """Yield a picture and its caption for each step."""
    env = gym.make("shieldkit/Warehouse-v0", render_mode="rgb_array", **OPTIONS)
    if shield:
        env = sk.wrap(env, [Clearance(env)])
    crashes = deliveries = 0
    for step in rollout(env, Racer(env), steps, seed=0):
        crashes, deliveries = crashes + step.info["crashes"], deliveries + step.info["deliveries"]
        title = "Shielded" if shield else "Bare"
        yield (
            Image.fromarray(env.render()),
            f"{title}:  crashes {crashes},  deliveries {deliveries}",
        )


def main(path=Path(__file__).parents[1] / "docs/images/warehouse.gif", steps=70):
    palette = Image.new("P", (1, 1))
    greys = [(level,) * 3 for level in (0, 60, 120, 180)]
    palette.putpalette([part for colour in [*COLOURS.values(), *greys] for part in colour])
    font, frames = ImageFont.load_default(18), []
    for pair in zip(panels(False, steps), panels(True, steps), strict=True):
        frame = Image.new("RGB", (2 * SIDE + 3 * MARGIN, SIDE + CAPTION + MARGIN), "white")
        for index, (picture, caption) in enumerate(pair):
            left = MARGIN + index * (SIDE + MARGIN)
            frame.paste(picture, (left, CAPTION))
            ImageDraw.Draw(frame).text((left, 7), caption, "black", font)
        frames.append(frame.quantize(palette=palette, dither=Image.Dither.NONE))
    with atomic_write(path) as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=250, loop=0)


if __name__ == "__main__":
    main()
