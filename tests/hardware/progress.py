"""A pytest plug-in that prints each case's start and result at once, so that a crash loses neither."""

import json
import os

MARK = "\n@@case "


def pytest_addoption(parser):
    parser.addoption("--done", action="append", default=[], help="leave out the case with exactly this id")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if item.nodeid not in config.option.done]


def pytest_collection_finish(session):
    _say(event="collected", cases=[item.nodeid for item in session.items])


def pytest_runtest_logstart(nodeid):
    _say(event="start", case=nodeid)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        text = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else report.longreprtext
        _say(event="result", outcome=report.outcome, text=text, figures=dict(report.user_properties))


def pytest_runtest_logfinish():
    _say(event="end")


def _say(**event):
    os.write(1, f"{MARK}{json.dumps(event)}\n".encode())
