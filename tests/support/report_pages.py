"""Run folders written by hand, and the pages that `msrl report` makes of them."""

import json
from html.parser import HTMLParser

import yaml

from mindspeed_rl_port.commands import report


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.texts, self.charts = set(), set(), [], {}
        self.source = file.read_text()
        self._figure = None  # its texts, and the elements that draw it
        self.feed(self.source)
        self.text = "|".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        if tag == "figure":
            self._figure = Figure(len(self.texts))
        if self._figure:
            self._figure.elements.append((tag, dict(attributes)))
        if tag == "figcaption":
            self._figure.legend_start = len(self.texts)

    def handle_endtag(self, tag):
        if tag == "h3" and self._figure:
            self.charts[" ".join(self.texts[self._figure.start :])] = self._figure
        if tag == "figure":
            self._figure.legend = self.texts[self._figure.legend_start :]
            self._figure = None

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []

    def between(self, start, end):
        """The text from one heading to another."""
        return self.text.partition(f"|{start}|")[2].partition(f"|{end}|")[0]


class Figure:
    def __init__(self, start):
        self.start, self.elements, self.legend = start, [], []

    def values(self, tag, attribute):
        return [found[attribute] for name, found in self.elements if name == tag and attribute in found]


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_run(folder, metrics, first=1, **config):
    write_rows(folder / "metrics.jsonl", [{"iteration": i, **row} for i, row in enumerate(metrics, first)])
    if config:
        (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder


def page_of(folder):
    assert report.main([str(folder)]) == 0
    return Page(folder / "report.html")
