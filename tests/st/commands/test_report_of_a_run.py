"""The page that a real run keeps shows what its logs hold."""

import json

from tests.support.recorded_run import QUESTIONS, run_config, write_rows
from tests.support.report_pages import Page
from tests.support.resumable import run

REWARDS = """
def judge(response, label, row):
    if label == "broken":
        raise KeyError("<b>rubric")
    return {"score": sum(response.encode()), "style": 0.25, "why": "It is <i>tidy."}

def sums_only(response, label, row):
    return 0.5 if row["data_source"] == "a/sums" else None
"""


def test_the_page_of_a_run_with_two_sources_two_verifiers_and_failures(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    judge, sums_only = (f"{tmp_path}/rewards.py:{name}" for name in ("judge", "sums_only"))
    kinds = [("1", "a/sums"), ("2", "words"), ("broken", "words"), ("4", "a/sums"), ("5", "words")]
    rows = [
        {"question": question, "answer": label, "data_source": source}
        for question, (label, source) in zip(QUESTIONS, kinds, strict=False)
    ]
    settings = {"valid_data_path": write_rows(tmp_path / "valid.jsonl", rows), "train_iters": 2}
    rl = {"verifier_function": [judge, sums_only], "eval_samples": 2}
    run(run_config(tmp_path, "ray_grpo", rows, run=settings, rl=rl))

    page = Page(tmp_path / "run" / "report.html")
    legends = {title: chart.legend[::2] for title, chart in page.charts.items()}
    for title in ("Reward", "Evaluation", "Held-out avg@2", "Held-out pass@2"):
        assert legends[f"{title} by source"] == ["a/sums", "words"]
    assert legends["Reward by verifier"] == legends["Evaluation by verifier"] == [judge, sums_only]
    assert legends["Verifiers' other numbers"] == [f"{judge}/style"]
    assert page.charts["Evaluation"].values("path", "d")

    logged = map(json.loads, (tmp_path / "run/rollouts/iter_0000002.jsonl").read_bytes().splitlines())
    best = max((row for row in logged if row["label"] == "2"), key=lambda row: row["reward"])
    samples = page.between("Sample answers", "Held-out answers")
    assert f"|Label|2|Best|Reward|{best['reward']:.4g}|Advantage|{best['advantage']:+.4g}|" in samples
    assert f"|{sums_only}|does not apply|" in samples
    assert f"|{judge}/why|It is <i>tidy.|" in samples
    assert "Iteration 0 beside iteration 2" in page.texts
    failures = page.between("Iteration 2: 3 failed", "Iteration 1: 3 failed")
    assert all(words in failures for words in ("<b>rubric", "train.jsonl", "|Label|broken|"))
