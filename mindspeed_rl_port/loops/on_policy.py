"""The on-policy loop: GRPO, DAPO, PPO and their variants."""

from functools import partial

from mindspeed_rl_port.agents.episodes import Episodes
from mindspeed_rl_port.agents.play import Player
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.loops.batch import Batch, with_advantages, with_log_probs
from mindspeed_rl_port.loops.evaluation import evaluate_and_show
from mindspeed_rl_port.loops.updates import update
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.run.sampling import open_rollout


def train(run: Run, player: Player, cluster: Cluster) -> None:
    job, actor = run.job, run.roles["actor"]
    with (
        open_rollout(job, cluster, actor, run.resumed_after) as rollout,
        Episodes(run, rollout, player) as episodes,
    ):
        for iteration in run.iterations(partial(evaluate_and_show, run, episodes)):
            groups, metrics = episodes.take(iteration)  # sampling, tools, rewards, filtering and staleness
            if groups:
                batch = Batch.of(groups, run.config, iteration)
                batch = with_log_probs(run, batch)  # the reference's, and the critic's values
                batch = with_advantages(run, batch)
                metrics |= update(run, batch, iteration) | batch.metrics
                run.folder.log_samples("rollouts", iteration, batch.log_rows(run.config.rl.log_rollouts))
            with job.phase("resharding_to_infer"), episodes.held():
                rollout.load(actor.weights(), iteration)
                metrics |= rollout.pop_metrics()
            run.record(iteration, metrics)
