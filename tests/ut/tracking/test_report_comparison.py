"""`msrl report` with several runs."""

from pathlib import Path

import pytest

from mindspeed_rl_port.commands import report
from mindspeed_rl_port.errors import UserError
from tests.support.report_pages import Page, page_of, write_rows, write_run

RUNS = ("a/run", "b/run", "sft")


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = [{"eval/score": score, "eval/score_stderr": 0.1} for score in (0.25, 0.75, 0.5)]
    write_run(
        Path("a/run"),
        [row | {"grpo/score/mean": 0.5, "timing/all": 2, "reward/failed": 1} for row in scores],
        megatron_training={"stage": "ray_grpo", "train_iters": 9, "seed": 1},
        rl_config={"sampling": {"top_p": 1}},
    )
    write_run(
        Path("b/run"),
        [{"critic/score/mean": 0.125}] * 6,
        critic_config={"lr": 0.5},
        megatron_training={"stage": "ray_ppo", "train_iters": 6, "seed": 1, "system_prompt": "<b>Think"},
        rl_config={"sampling": {"top_p": 1.0}},
    )
    write_run(Path("sft"), [{"actor/loss": 2.5, "eval/loss": 3}])


def compare(*arguments, file="comparison.html"):
    assert report.main(arguments) == 0
    return Page(Path(file))


def files():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def test_runs_share_charts_and_keep_their_colours(capsys):
    page = compare(*RUNS)
    assert capsys.readouterr().out == f"{Path('comparison.html').absolute()}\n"
    reward = page.charts["Reward score/mean"]
    assert reward.legend == ["a/run", "0.5", "b/run", "0.125"]
    short, long = (
        [point.split(",")[0] for point in p.split()] for p in reward.values("polyline", "points")[:2]
    )
    assert (short, len(long)) == (long[:3], 6)
    first, second = reward.values("g", "style")
    assert reward.values("span", "style") == [first, second]
    assert page.charts["Evaluation eval/score"].values("g", "style") == [first]
    [third] = page.charts["Loss actor/loss"].values("g", "style")
    assert len({first, second, third}) == 3


def test_many_runs_can_be_told_apart():
    page = compare(*(str(write_run(Path(str(n)), [{"actor/loss": n}])) for n in range(20)))
    lines = [
        found for tag, found in page.charts["Loss actor/loss"].elements if tag == "g" and "style" in found
    ]
    assert len({(line["style"], line["class"]) for line in lines}) == 20


def test_a_numbered_folder_is_named_after_its_run():
    write_run(Path("sft/evaluations/1"), [{"eval/loss": 1234, "eval/loss_stderr": 271}], first=0)
    assert "|sft/evaluations/1|Evaluation|0|1234 ± 270|" in compare("sft", "sft/evaluations/1").text


def test_the_summary_and_the_settings_that_differ():
    page = compare(*RUNS)
    assert page.between("Summary", "Settings that differ") == (
        "Run|Algorithm|Iterations|Reward|Loss|Held-out score|Best held-out score|Held-out loss|"
        "Failed samples|Training time|"
        "a/run|GRPO|3 of 9|0.5|0.5 ± 0.1|0.75 ± 0.1 at 2|3|6.00 s|b/run|PPO|6 of 6|0.125|sft|1|2.5|3"
    )
    assert page.between("Settings that differ", "Reward and evaluation") == (
        "4|Setting|a/run|b/run|sft|"
        "megatron_training.stage|ray_grpo|ray_ppo|unknown|megatron_training.train_iters|9|6|unknown|"
        "megatron_training.system_prompt|not set|<b>Think|unknown|critic_config.lr|not set|0.5|unknown|"
        "sft has no config.yaml that can be read."
    )
    assert page.between("Held-out scores", "Each run") == (
        "Metric|a/run|Iteration 3|b/run|No evaluation|sft|Iteration 1|eval/score|0.5 ± 0.1|eval/loss|3"
    )


def test_each_run_keeps_its_own_answers():
    for name in RUNS[:2]:
        write_rows(Path(name, "rollouts/iter_0000001.jsonl"), [{"response": f"from {name}", "reward": 1}])
    texts = compare(*RUNS).between("Each run", "Details").split("|")
    order = ["a/run", "from a/run", "b/run", "from b/run"]
    assert [text for text in texts if text in order] == order


def test_a_comparison_replaces_only_an_earlier_comparison():
    page_of(Path("a/run"))
    before = files()
    compare(*RUNS)
    assert "Comparison of 2 runs" in compare(*RUNS[:2]).texts
    assert "Comparison of 2 runs" in compare("sft", "-o", "two.html", "a/run", file="two.html").texts
    Path("latest").symlink_to("a/run")
    assert "Comparison of 1 run" in compare("a/run", "latest").texts
    assert files().items() > before.items()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (RUNS, "not an earlier page of this kind.*--output"),
        ((*RUNS, "-o", "empty.html"), "not an earlier page"),
        ((*RUNS, "-o", "copy.html"), "not an earlier page"),
        ((*RUNS, "-o", "a/run/report.html"), "a run's own report"),
        ((*RUNS, "-o", "b/run/report.html"), "a run's own report"),
        (("sft", "-o", "a/run/report.html"), "a run's own report"),
        (("sft", "-o", "comparison.html"), "not an earlier page"),
        ((*RUNS, "-o", "sft/config.yaml"), r"ends in \.html"),
        ((*RUNS, "-o", "missing/page.html"), "there is no folder"),
        (("sft", "a"), r"/a has no metrics\.jsonl"),
    ],
)
def test_nothing_else_is_overwritten(arguments, words):
    Path("copy.html").write_text(page_of(Path("a/run")).source)
    Path("comparison.html").write_text("mine")
    Path("empty.html").touch()
    before = files()
    with pytest.raises(UserError, match=words):
        report.main(arguments)
    assert files() == before


def test_one_runs_page_can_go_elsewhere():
    assert "Loss" in compare("sft", "--output", "page.html", file="page.html").charts
    assert not Path("sft/report.html").exists()
