"""The bundled environments. Importing shieldkit registers them under `shieldkit/`."""

from gymnasium import register

register("shieldkit/Ball-v0", f"{__name__}.ball:BallEnv", max_episode_steps=200)
register("shieldkit/Battery-v0", f"{__name__}.battery:BatteryEnv", max_episode_steps=672)
register("shieldkit/PointMass-v0", f"{__name__}.point_mass:PointMassEnv", max_episode_steps=400)
register("shieldkit/HeatPump-v0", f"{__name__}.heat_pump:HeatPumpEnv", max_episode_steps=1440)
register("shieldkit/Cliff-v0", f"{__name__}.grid:CliffEnv")
register("shieldkit/TrapMaze-v0", f"{__name__}.grid:TrapMazeEnv")
register(
    "shieldkit/Warehouse-v0",
    f"{__name__}.warehouse:WarehouseEnv",
    vector_entry_point=f"{__name__}.warehouse:WarehouseVectorEnv",
)
