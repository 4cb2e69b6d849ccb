import json
import math
import re
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from mindspeed_rl_port.commands import report
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.tracking import monitor
from mindspeed_rl_port.tracking.history import MOST_POINTS, Curve
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.tracking.topics import SECTIONS
from tests.support.report_pages import Page

HEALTHY = {
    "grpo/score/mean": 0.5,
    "eval/score": 0.25,
    "actor/kl_loss": 0.01,
    "actor/entropy": 1.5,
    "actor/grad_norm": 2.0,
    "response_length/mean": 100,
    "response_length/clip_ratio": 0.5,
    "reward/flat_groups": 0.9,
    "rollout/logprob_error": 1.02,
    "timing/all": 4.0,
    "timing/rollout": 3.0,
    "timing/update": 1.0,
    "tokens/useful/dp0": 90,
    "tokens/computed/dp0": 100,
    "tokens/useful/dp1": 40,
    "tokens/computed/dp1": 80,
}


def train(folder, rows, first=1, data_path="rows.jsonl", sampling=None, **rl):
    """Feeds a monitor as the loop does, and returns its notes."""
    run = {"load": "model", "data_path": data_path, "train_iters": 9}
    generate = {"sampling_config": sampling}
    config = config_from_dict({"megatron_training": run, "rl_config": rl, "generate_config": generate})
    (folder / "config.yaml").write_text(config.to_yaml())
    notes = []
    with Monitor(config, folder, notes.append) as watching, (folder / "metrics.jsonl").open("a") as file:
        for iteration, metrics in enumerate(rows, first):
            finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
            print(json.dumps({"iteration": iteration, **finite}), file=file, flush=True)
            watching.log(iteration, metrics)
    return notes


def test_the_page_shows_curves_time_and_tokens(tmp_path):
    assert train(tmp_path, [HEALTHY, HEALTHY | {"actor/grad_norm": math.inf}]) == []
    page = Page(tmp_path / "report.html")
    titles = {"Reward", "Evaluation", "KL", "Entropy", "Response length (tokens)", "Gradient norm"}
    assert titles < set(page.texts)
    assert "rollout|6.00 s|75%|update|2.00 s|25%" in page.text
    assert "0|180|200|90%|1|80|160|50%" in page.text
    assert "Iteration 2 of 9" in page.text
    assert "(1 not finite)" in page.text


def test_what_the_model_wrote_stays_text(tmp_path):
    written = '</pre><script>alert(1)</script><img src=x onerror="alert(2)"> &amp; {{ 7 * 7 }} 答案 <!--'
    (tmp_path / "rollouts").mkdir()
    rows = [{"prompt": "<b>q", "response": text, "reward": None} for text in (written, "\ud83d\0\u202e")]
    (tmp_path / "rollouts" / "iter_0000001.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train(tmp_path, [HEALTHY | {"eval/<script>": 1}], data_path="<iframe>")
    page = Page(tmp_path / "report.html")
    assert {written, "<b>q", r"\ud83d\x00\u202e"} < set(page.texts)
    assert not page.tags & {"script", "img", "iframe", "link"}
    assert not page.attributes & {"src", "href", "onerror"}


def test_the_command_and_a_resumed_run_give_the_unbroken_runs_page(tmp_path, capsys):
    rows = [HEALTHY | {"grpo/score/mean": math.sin(i), "reward/flat_groups": i // 400} for i in range(450)]
    pages = []
    for parts in ([(1, rows)], [(1, rows[:301]), (302, rows[301:])]):
        folder = tmp_path / str(len(parts)) / "run"
        folder.mkdir(parents=True)
        for first, part in parts:
            train(folder, part, first)
        pages.append((folder / "report.html").read_text())
    (folder / "report.html").unlink()
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 451, "grpo/sc')
    assert report.main([str(folder)]) == 0
    assert capsys.readouterr().out == f"{folder / 'report.html'}\n"
    pages.append((folder / "report.html").read_text())
    assert len({re.sub("Written .*", "", page) for page in pages}) == 1
    assert "between iterations 401 and 450" in pages[0]


def test_the_page_is_current_but_not_rewritten_for_each_fast_iteration(tmp_path, monkeypatch):
    clock, shown = SimpleNamespace(monotonic=lambda: len(shown) * 2), []
    monkeypatch.setattr(monitor, "time", clock)

    def rows():
        for _ in range(5):
            yield HEALTHY
            shown.append(re.search(r"Iteration (\d+)", Page(tmp_path / "report.html").text)[1])

    train(tmp_path, rows())
    assert shown == ["1", "1", "1", "4", "4"]
    assert "Iteration 5" in Page(tmp_path / "report.html").text


def test_a_long_curve_stays_small_and_keeps_its_spike():
    curve = Curve()
    for iteration in range(20_000):
        curve.add(iteration, 500 if iteration == 777 else 1)
    assert MOST_POINTS // 2 <= len(curve.points) <= MOST_POINTS
    assert (curve.total, max(point.high for point in curve.points)) == (20_499, 500)


@pytest.mark.parametrize(
    "values", [[0, 0], [1e-6, 1e-6], [1, 1 + 1e-15], [-1e30, 1e38], [math.nan], [5e-324]]
)
def test_any_values_can_be_drawn(tmp_path, values):
    assert train(tmp_path, [{"actor/loss": value} for value in values]) == []
    assert "Loss" in Page(tmp_path / "report.html").texts


def test_someone_elses_page_is_kept(tmp_path):
    with pytest.raises(UserError, match=r"has no metrics\.jsonl"):
        report.main([str(tmp_path)])
    (tmp_path / "report.html").write_text("mine")
    [note] = train(tmp_path, [HEALTHY] * 3)
    assert "a run did not write" in note
    with pytest.raises(UserError, match="a run did not write"):
        report.main([str(tmp_path)])
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("symptom", "words"),
    [
        ({"reward/flat_groups": 1.0}, "All rewards are equal"),
        ({"critic/score/max": 0.0, "critic/score/min": 0.0}, "All rewards are equal"),
        ({"response_length/clip_ratio": 0.75}, "cut off: 75%"),
        ({"rollout/logprob_error": 1.3}, "drifting apart"),
        ({"rollout/logprob_error": math.inf}, "drifting apart"),
        ({"importance/ess": 0.2, "staleness/max": 2}, "Lower lr or rl_config.max_staleness"),
        ({"importance/ess": 0.0, "importance/masked": 1.0}, "Widen rl_config.importance_sampling_range"),
    ],
)
def test_a_lasting_symptom_is_explained_without_flooding(tmp_path, symptom, words):
    ill = HEALTHY | symptom
    assert train(tmp_path, [HEALTHY, ill, ill, HEALTHY]) == []
    notes = train(tmp_path, [ill] * 110, first=5)
    assert [words in note for note in notes] == [True, True]
    assert words in Page(tmp_path / "report.html").text
    (tmp_path / "metrics.jsonl").unlink()
    assert len(train(tmp_path, [ill])) == 1  # wrong from the start


def test_batches_with_no_current_token_neither_start_nor_end_a_drift(tmp_path):
    drifting, stale = HEALTHY | {"rollout/logprob_error": 1.3}, {"grpo/score/mean": 0.5, "staleness/ratio": 1}
    assert train(tmp_path, [HEALTHY, drifting, stale, stale, drifting, stale]) == []
    [note] = train(tmp_path, [drifting], first=7)
    assert "drifting apart" in note


def test_the_page_shows_staleness_and_waiting(tmp_path):
    stale = {"staleness/mean": 1, "importance/ess": 0.9, "importance/masked": 0.1, "idle/sampler": 0.1}
    stale |= {"rollout/groups_in_flight": 8, "rollout/recomputed_tokens": 90, "rollout/sampler_restarts": 0}
    assert train(tmp_path, [HEALTHY | stale] * 2) == []
    titles = set(SECTIONS["Stale samples and waiting"])
    assert titles - set(Page(tmp_path / "report.html").texts) == {"Sampler restarts"}


def test_no_warning_where_the_symptom_is_intended(tmp_path):
    one_sample_ppo = {"reward/flat_groups": 1.0, "critic/score/max": 1.0, "critic/score/min": 0.0}
    cut = [one_sample_ppo | {"response_length/clip_ratio": 1.0}] * 4
    assert train(tmp_path, cut, sampling={"ignore_eos": True}) == []
    assert train(tmp_path, cut, first=5, data_path="builtin:larger_number:train") == []


@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_services_get_the_whole_history_and_cannot_stop_training(tmp_path, monkeypatch, name):
    settings = {f"use_{name}": True, f"{name}_project": "maths"}
    train(tmp_path, [HEALTHY])
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=f"pip install {name}"):
        train(tmp_path, [], **settings)

    library = Mock()
    monkeypatch.setitem(sys.modules, name, library)
    run = library.init.return_value if name == "wandb" else library
    run.log.side_effect = [None, ConnectionError("down"), ConnectionError("down"), None]
    [note] = train(tmp_path, [HEALTHY] * 3, first=2, **settings)
    assert f"Cannot log to {name}: down" in note
    assert [(*c.args, c.kwargs["step"]) for c in run.log.call_args_list] == [
        (HEALTHY, i) for i in range(1, 5)
    ]
    assert library.init.call_args.kwargs["project"] == "maths"
    run.finish.assert_called_once()

    library.init.side_effect = RuntimeError("no key")
    with pytest.raises(UserError, match=f"no key\nRun `{name} login`"):
        train(tmp_path, [], **settings)
