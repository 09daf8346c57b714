"""Vector environments of two copies, in this process or in workers."""

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv


def vector_of(kind, make):
    if kind == "sync":
        return SyncVectorEnv([make] * 2)
    return AsyncVectorEnv([make] * 2, context="fork")
