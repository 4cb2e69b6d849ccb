"""Whole runs on weighted data sets."""

from collections import Counter

import pytest

from mindspeed_rl_port.errors import UserError
from tests.support.recorded_run import read_rows, write_rows
from tests.support.resumable import ROWS, differing, resumable_config, run, run_until


def weighted_config(folder, stage, cut=2, weights=(3, 1), **settings):
    folder.mkdir(exist_ok=True)
    paths = [write_rows(folder / "few.jsonl", ROWS[:cut]), write_rows(folder / "many.jsonl", ROWS[cut:])]
    return resumable_config(folder, stage, {"data_path": paths, "data_weights": list(weights), **settings})


def test_each_batch_has_the_shares_and_resuming_is_exact(tmp_path):
    run(weighted_config(tmp_path / "whole", "ray_grpo"))
    run_until(weighted_config(tmp_path / "broken", "ray_grpo"), 1)
    run(weighted_config(tmp_path / "broken", "ray_grpo"))
    assert differing(tmp_path / "whole/run", tmp_path / "broken/run") == []
    few = [row["question"] for row in ROWS[:2]]
    logs = list((tmp_path / "whole/run/rollouts").glob("iter_*"))
    assert [Counter(row["prompt"] in few for row in read_rows(log)) for log in logs] == [
        {True: 9, False: 3}
    ] * 3


def test_other_shares_make_another_run_and_start_up_shows_its_data(tmp_path, capfd):
    run(weighted_config(tmp_path, "sft", train_iters=0, eval_iters=0))
    shown = " ".join(capfd.readouterr().out.split())
    assert all(
        text in shown for text in ("prompt = 'question'", "75% from the 2 rows", "as the model sees it")
    )
    for change, message in (({"weights": (1, 1)}, "data_weights: "), ({"cut": 3}, r"\[2,4\] -> \[3,3\]")):
        with pytest.raises(UserError, match=message):
            run(weighted_config(tmp_path, "sft", train_iters=0, eval_iters=0, **change), worker=None)
