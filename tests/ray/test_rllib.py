import json
import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.rllib.algorithms import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune.registry import register_env

import shieldkit as sk
from examples import rllib_cliff
from shieldkit import audit
from shieldkit.cli.main import main
from shieldkit_adapters.pettingzoo import JointShield, WarehouseParallelEnv
from shieldkit_adapters.rllib import ShieldCallback, runner_log, shielded
from shieldkit_plugins import Clearance
from tests.adapters.tasks import Levers, hot_lever


def docs_block():
    page = (Path(__file__).parents[2] / "docs/reference/adapters.md").read_text()
    return re.search(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


def small(runners):
    return (
        PPOConfig()
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=2,
            sample_timeout_s=600,
            env_to_module_connector=lambda env, spaces, device: FlattenObservations(),
        )
        .training(train_batch_size_per_learner=200, minibatch_size=100, num_epochs=4)
        .training(lr=0.02, gamma=0.0)
        .rl_module(model_config={"fcnet_hiddens": [16]})
        .reporting(metrics_num_episodes_for_smoothing=20)
        .debugging(seed=0)
    )


def test_two_remote_runners_learn_without_harm_and_their_logs_add_up(tmp_path, monkeypatch, capsys):
    def own_counts(runner):
        envs = runner.env.unwrapped
        stats = [shield.stats for shield in envs.get_attr("shield")]
        harm, steps = envs.get_attr("harm"), envs.get_attr("steps")
        return sum(harm), sum(steps), sum(each.interventions for each in stats)

    monkeypatch.chdir(tmp_path)  # the runners stay where Ray started them
    config = shielded(small(2), lambda context: Levers(), [hot_lever()], penalty=1, audit="logs")
    algorithm = config.build_algo()
    results = [algorithm.train()["env_runners"] for _ in range(6)]
    counts = algorithm.env_runner_group.foreach_env_runner(own_counts, local_env_runner=False)
    algorithm.stop()
    harm, steps, interventions = np.sum(counts, axis=0)
    assert harm == 0 and len(counts) == 2 and all(own[2] > 0 for own in counts)
    assert results[0]["episode_return_mean"] < 2 and results[-1]["episode_return_mean"] > 4
    logged = results[-1]["shield"]
    assert (logged["decisions"], logged["interventions"]) == (steps, interventions)
    for number, own in enumerate(counts, 1):
        (file,) = (tmp_path / "logs").glob(f"runner-{number}-*.jsonl")
        assert audit.summary(file).interventions == own[2]
    capsys.readouterr()
    assert main(["audit", "summary", "logs", "--json"]) == 0
    merged, _ = json.JSONDecoder().raw_decode(capsys.readouterr().out)
    assert (merged["decisions"], merged["interventions"]) == (steps, interventions)


def test_a_refusal_in_a_remote_runner_stops_training(tmp_path):
    never = sk.allow(lambda state, action: False, name="never")
    algorithm = shielded(small(1), lambda context: Levers(), [never], audit=tmp_path).build_algo()
    with pytest.raises(ray.exceptions.RayError):
        algorithm.train()
    algorithm.stop()
    assert [r["status"] for r in audit.Log(tmp_path) if "status" in r] == ["refused"]


def test_a_config_file_and_the_users_callbacks_travel_in_the_config(tmp_path):
    class Own(RLlibCallback):
        pass

    file = tmp_path / "shield.toml"
    cliff = Path(rllib_cliff.__file__).with_name("cliff.toml").read_text()
    file.write_text(f'{cliff.partition("[audit]")[0]}\n[audit]\npath = "logs"\nevery_step = true\n')
    given = small(0).callbacks(Own).environment(env_config={"max_episode_steps": 10})
    config = shielded(given, "CliffWalking-v1", file)
    file.unlink()
    assert config.callbacks_class == [Own, ShieldCallback] and given.env is None
    runner = SingleAgentEnvRunner(config=ray.cloudpickle.loads(ray.cloudpickle.dumps(config)))
    episodes = runner.sample(num_timesteps=100)
    runner.stop()
    assert max(map(len, episodes)) == 10
    assert min(min(episode.get_rewards()) for episode in episodes) > -100
    assert audit.summary(tmp_path / "logs").decisions == sum(map(len, episodes))


def test_mistakes_are_named_on_the_driver(tmp_path):
    with pytest.raises(sk.ConfigError, match="did you mean 'penalty'"):
        shielded(small(2), "CliffWalking-v1", [], penality=1)
    (tmp_path / "audit.jsonl").touch()
    with pytest.raises(sk.ConfigError, match="name a folder"):
        shielded(small(2), "CliffWalking-v1", [], audit=tmp_path / "audit.jsonl")


def test_no_environment_runs_without_its_shield():
    bare = small(0).evaluation(evaluation_config={"env": "CliffWalking-v1"})
    with pytest.raises(sk.UnsafeSetup, match="evaluation would run"):
        shielded(bare, "CliffWalking-v1", [])
    other = shielded(small(0), "CliffWalking-v1", [])
    shielded(small(0).evaluation(evaluation_config={"env": other.env}), "CliffWalking-v1", [])
    runner = SingleAgentEnvRunner(config=other.environment("CliffWalking-v1"))
    with pytest.raises(sk.UnsafeSetup, match="no shield"):
        runner.sample(num_timesteps=2)
    runner.stop()


def test_a_log_folder_may_be_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = shielded(small(0), lambda context: Levers(), [hot_lever()], audit="~/logs")
    monkeypatch.undo()
    runner = SingleAgentEnvRunner(config=config)
    steps = sum(map(len, runner.sample(num_timesteps=40)))
    runner.stop()
    assert audit.summary(tmp_path / "logs").decisions == steps


def test_agents_of_a_parallel_env_are_counted_one_by_one(tmp_path):
    def create(context):
        env = WarehouseParallelEnv(taxis=3)
        log = runner_log(tmp_path, context)
        return ParallelPettingZooEnv(JointShield(env, [Clearance(env)], audit=log))

    register_env("fleet", create)
    config = PPOConfig().environment("fleet", disable_env_checking=True).callbacks(ShieldCallback)
    config.multi_agent(policies=["taxi"], policy_mapping_fn=lambda *args, **kwargs: "taxi")
    runner = MultiAgentEnvRunner(config=config)
    (episode,) = runner.sample(num_timesteps=30)
    counts = runner.metrics.peek("shield")
    runner.stop()
    assert not any(info.get("crashed") for own in episode.get_infos().values() for info in own)
    assert counts["decisions"] == 90
    assert counts["interventions"] >= audit.summary(tmp_path).interventions > 0


def test_the_docs_block_runs_and_its_checkpoint_keeps_the_shield(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(docs_block().replace("num_env_runners=2", "num_env_runners=0"), {})
    first = audit.summary("logs").interventions
    algorithm = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    algorithm.train()
    algorithm.stop()
    assert audit.summary("logs").interventions > first > 0


def test_the_example_shows_falls_bare_and_none_shielded(tmp_path):
    falls = rllib_cliff.main(iterations=1, folder=tmp_path, runners=0)
    assert falls["bare"] > falls["shielded"] == 0


class Stopped(Exception):
    """Ends a program at the point where it would have started Ray."""


@pytest.mark.parametrize("program", ["example", "docs"])
def test_as_written_they_start_a_ray_that_asks_for_no_metadata(program, tmp_path, monkeypatch):
    """No Ray is started here. Ray's own code says what it would do, with its requests cut off."""
    from ray._common.usage import usage_lib

    def provider():
        path = Path("~/ray_bootstrap_config.yaml").expanduser()  # as its UsageStatsHead has it
        return usage_lib.get_cluster_config_to_report(str(path)).cloud_provider

    def init(address, **options):
        assert (address, provider(), options["resources"]) == ("local", "local", {"TPU": 0})
        assert not usage_lib.usage_stats_enabled()
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        raise Stopped

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "asked")
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(ray, "init", init)
    assert "asked" in provider()
    Path("docs.py").write_text(docs_block())
    with pytest.raises(Stopped):
        runpy.run_path(
            rllib_cliff.__file__ if program == "example" else "docs.py", run_name="__main__"
        )
    assert Path.home() == tmp_path
