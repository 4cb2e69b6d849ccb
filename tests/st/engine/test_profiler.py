import json

from tests.support.recorded_run import record, run_config


def traces(folder, settings, **options):
    profiler = {"profiler_config": {"integrated": {"profile": True, **settings}}}
    record(run_config(folder, "ray_grpo", sections=profiler, **options))
    root = folder / "run" / "profile"
    return {
        str(path.relative_to(root)): {
            event.get("name") for event in json.loads(path.read_text())["traceEvents"]
        }
        for path in root.rglob("*.json")
    }


def test_only_the_chosen_ranks_and_steps_are_traced(tmp_path):
    settings = {"profile_ranks": [1], "profile_step_start": 2, "profile_step_end": 3}
    found = traces(tmp_path, settings, run={"train_iters": 3}, dp=2)
    assert list(found) == ["iter_0000002/actor_rank1.json"]
    (events,) = found.values()
    assert {
        "actor_generate",
        "reference_compute_log_prob",
        "actor_update",
        "sync_sampler",
        "aten::mm",
    } <= events


def test_one_stage_is_traced_to_the_end_of_the_run(tmp_path):
    found = traces(tmp_path, {"stage": "actor_update", "profile_step_end": -1}, run={"train_iters": 2})
    assert sorted(found) == ["iter_0000001/actor_rank0.json", "iter_0000002/actor_rank0.json"]
    assert all("actor_update" in events and "actor_generate" not in events for events in found.values())
