"""The report's answers, and its curves for each source and verifier."""

import re

import pytest

from mindspeed_rl_port.tracking import answers
from tests.support.report_pages import page_of, write_rows, write_run

REWARD = {"grpo/score/mean": 0.5}
TRAINED, FAILED = "rollouts/iter_0000001.jsonl", "rollouts/failed_0000001.jsonl"
BEFORE, AFTER = "eval/iter_0000000.jsonl", "eval/iter_0000001.jsonl"


def row(group, response, reward, **fields):
    return {"group": group, "prompt": f"q{group}", "response": response, "reward": reward, **fields}


def test_a_group_shows_its_best_and_worst_first_with_all_that_is_known_of_them(tmp_path):
    write_run(tmp_path, [REWARD], rl_config={"n_samples_per_prompt": 4})
    known = {"label": ["4", "四"], "source": "sums", "finish_reason": "stop"}
    scores = {"exact": 1, "dir/judge.py:score": None, "dir/judge.py:score/style": 0.25}
    rows = [
        row(0, "fair", 0.5, **known),
        row(1, "same", 1, label=0),
        row(0, "worst", -1, **known | {"finish_reason": "length", "advantage": -1.25}),
        row(0, "best", 2, **known, scores=scores, advantage=1.5, remarks={"judge/why": "Tidy."}),
        row(1, "", 1, label=0),
        row(0, "good", 1, **known),
    ]
    write_rows(tmp_path / TRAINED, rows)
    assert page_of(tmp_path).between("Group 0", "Details").split("|Group 1|") == [
        '4 answers|Source|sums|Prompt|q0|Label|["4", "四"]|'
        "Best|Reward|2|Advantage|+1.5|Stopped|"
        "exact|1|dir/judge.py:score|does not apply|dir/judge.py:score/style|0.25|best|judge/why|Tidy.|"
        "Worst|Reward|-1|Advantage|-1.25|Cut off at the length limit|worst|"
        "2 other answers|Reward|1|Stopped|good|Reward|0.5|Stopped|fair",
        "2 of its 4 answers, all with the same reward|Prompt|q1|Label|0|"
        "Reward|1|same|Reward|1|The response is empty.",
    ]


def test_rows_of_the_first_release_show_what_they_have(tmp_path):
    write_run(tmp_path, [REWARD])
    write_rows(tmp_path / TRAINED, [row(0, "no", 0, prompt_ids=[1], response_ids=[2]), row(0, "yes", 1)])
    shown = page_of(tmp_path).between("Group 0", "Details")
    assert shown == "2 answers|Prompt|q0|Best|Reward|1|yes|Worst|Reward|0|no"


def test_a_rare_cause_is_shown_beside_a_common_one_even_if_the_iteration_never_ended(tmp_path):
    write_run(tmp_path, [])
    rare = row(9, "odd", -1, cause="KeyError: 'x'", place="rows.jsonl, line 7", label="3")
    write_rows(tmp_path / FAILED, [rare, *[row(0, "slow", None, cause="timed out")] * 20])
    shown = page_of(tmp_path).between("Failed samples", "Details")
    assert shown.startswith("Iteration 1: 21 failed|6 are shown.")
    assert "|20|timed out|1|KeyError: 'x'|Prompt|q0|Failed|timed out|slow|" in shown
    assert "|Row|rows.jsonl, line 7|Prompt|q9|Label|3|Reward|-1|Failed|KeyError: 'x'|odd|" in shown


def test_the_first_held_out_answer_stands_beside_the_latest(tmp_path):
    write_run(tmp_path, [{"eval/score": 0.25}, {"eval/score": 0.5, "eval/score_stderr": 0.125}], first=0)
    before = [row(group, f"old{group}", 0, greedy=True) for group in range(40)]
    after = [row(group, f"new{group}", int(group == 38), greedy=True) for group in range(39)]
    after += [row(39, "hangs", None, greedy=True, cause="timed out"), row(38, "sampled", 0, greedy=False)]
    write_rows(tmp_path / BEFORE, before)
    write_rows(tmp_path / AFTER, after[::-1])
    page = page_of(tmp_path)
    assert "Metric|Iteration 0|Iteration 1|eval/score|0.25|0.5 ± 0.12|" in page.text
    assert "The reward rose on 1, fell on 1 and stayed the same on 38." in page.text
    assert "|q38|Iteration 0|Reward|0|old38|Iteration 1|Reward|1|new38|" in page.text
    assert "|q39|Iteration 0|Reward|0|old39|Iteration 1|Failed|timed out|hangs|" in page.text
    assert "Evaluation at iteration 1: 1 failed" in page.texts
    assert "sampled" not in page.texts

    write_rows(tmp_path / AFTER, [row(0, "new", 1, greedy=True, prompt="another question")])
    assert "old0" not in page_of(tmp_path).texts
    assert "|another question|Reward|1|new|" in page_of(tmp_path).text


def test_a_folder_with_only_an_evaluation(tmp_path):
    scores = {"eval/pass@4": 0.75, "eval/pass@4_stderr": 0.05, "eval/score/a": 1, "eval/score": 0.5}
    write_run(tmp_path, [scores], first=0)
    write_rows(tmp_path / BEFORE, [row(0, "four", 1, greedy=True, label="4")])
    page = page_of(tmp_path)
    table = page.between("Held-out scores", "Held-out answers")
    assert table == "Metric|Iteration 0|eval/score|0.5|eval/pass@4|0.75 ± 0.05|eval/score/a|1"
    assert "|Prompt|q0|Label|4|Reward|1|four|" in page.text
    assert not page.charts


def test_each_metric_is_drawn_with_its_kind_whatever_its_source_or_verifier_is_called(tmp_path):
    charts = {
        "Reward": {"dapo/score/mean": "dapo/score/mean"},
        "Evaluation": {"eval/score": "eval/score", "eval/avg@4": "eval/avg@4"},
        "Reward by source": {"reward/source/a/b": "a/b", "reward/source/x_rewards/mean": "x_rewards/mean"},
        "Evaluation by source": {f"eval/score/{name}": name for name in ("mean", "mean_stderr")},
        "Held-out avg@4 by source": {"eval/avg@4/a/b": "a/b"},
        "Held-out pass@4 by source": {"eval/pass@4/a/b": "a/b"},
        "Held-out loss by source": {"eval/loss/chat": "chat"},
        "Reward by verifier": {f"{name}_rewards/mean": name for name in ("eval/f.py:g", "exact")},
        "Evaluation by verifier": {f"eval/verifier/{name}": name for name in ("exact", "my_rewards/f.py:g")},
        "Verifiers' other numbers": {"my_rewards/f.py:g_rewards/style": "my_rewards/f.py:g/style"},
        "Verifiers' other numbers in evaluation": {"eval/verifier/d/f.py:g/style": "d/f.py:g/style"},
    }
    metrics = {metric: 1 for legend in charts.values() for metric in legend}
    page = page_of(write_run(tmp_path, [metrics | {"reward/failed": 0}, {}, metrics]))
    expected = {
        title: [text for n in legend.values() for text in (n, "1")] for title, legend in charts.items()
    }
    assert {title: chart.legend for title, chart in page.charts.items()} == expected


def test_an_error_bar_spans_one_standard_error_to_each_side(tmp_path):
    scores = [(0, None), (1, None), (0.5, 0.25)]
    page = page_of(write_run(tmp_path, [{"eval/score": s, "eval/score_stderr": e} for s, e in scores]))
    chart = page.charts["Evaluation"]
    zero, one, _ = map(float, chart.values("circle", "cy"))
    [bar] = chart.values("path", "d")
    ends = re.fullmatch(r"M[\d.]+,([\d.]+)[^M]*V([\d.]+)[^M]*", bar).groups()
    assert [(float(y) - zero) / (one - zero) for y in ends] == pytest.approx([0.75, 0.25])
    assert chart.legend == ["eval/score", "0.5 ± 0.25"]


def test_every_field_and_name_stays_text(tmp_path):
    text = '"></title></pre><img src=x onerror=a()>{{ 7 * 7 }}\\g<0>\x1b\u202e\ud800'
    patterns = ("reward/source/{}", "eval/score/{}", "{}_rewards/mean", "eval/{}", "timing/{}", "{}")
    folder = tmp_path / "<img src=x>"
    config = {"megatron_training": {"stage": text, "data_path": [text], "train_iters": text, text: text}}
    write_run(folder, [{pattern.format(text): 1 for pattern in patterns}], **config)
    fields = ("group", "prompt", "response", "label", "source", "finish_reason", "cause", "place")
    answer = dict.fromkeys(fields, text) | {"scores": {text: 1}, "remarks": {text: text}, "greedy": True}
    for name in (TRAINED, FAILED, BEFORE, AFTER):
        write_rows(folder / name, [answer])
    page = page_of(folder)
    assert "img" not in page.tags
    assert not page.attributes & {"src", "onerror"}
    assert not set(page.source) & {"\x1b", "\u202e"}
    assert page.charts["Reward by source"].legend == [text[:-3] + r"\x1b\u202e\ud800", "1"]


def test_damaged_rows_do_not_hide_the_others(tmp_path):
    write_run(tmp_path, [REWARD])
    odd = {"group": [1], "prompt": {"a": 1}, "reward": "high", "scores": [1], "advantage": float("nan")}
    write_rows(tmp_path / TRAINED, [[], odd, {}, row(0, "whole", 1)])
    with (tmp_path / TRAINED).open("a") as file:
        file.write('{"group": 0, "resp')
    (tmp_path / FAILED).mkdir()
    assert "whole" in page_of(tmp_path).texts


def test_only_the_start_of_a_large_log_is_read_and_the_page_says_so(tmp_path, monkeypatch):
    write_run(tmp_path, [REWARD])
    write_rows(tmp_path / TRAINED, [row(0, "x" * 1000, reward) for reward in range(10)])
    monkeypatch.setattr(answers, "MOST_BYTES", 3500)
    page = page_of(tmp_path)
    assert f"From the first 3 rows of {TRAINED}, which has more." in page.text
    assert "Best|Reward|2|" in page.text


def test_the_page_stops_growing_with_the_logs(tmp_path):
    sizes = []
    for scale in (1, 3):
        sources = {f"reward/source/{number:04}{'s' * 300 * scale}": 1 for number in range(600 * scale)}
        folder = write_run(tmp_path / str(scale), [sources, *[REWARD] * 400 * scale])
        scores = {f"{number:03}": 1 for number in range(20 * scale)}
        fields = {"scores": scores, "remarks": scores, "greedy": True, "label": "y" * 7000 * scale}
        rows = [row(i // 8, "x" * 7000 * scale, i % 8, cause=f"{i:04}", **fields) for i in range(100 * scale)]
        for name in (TRAINED, FAILED, BEFORE):
            write_rows(folder / name, rows)
        page = page_of(folder)
        assert f"no room to draw {600 * scale - 24} more" in page.text
        sizes.append(len(page.source))
    assert sizes[1] < 1.05 * sizes[0] < 1_000_000
