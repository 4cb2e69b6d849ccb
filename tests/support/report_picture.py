"""`python -m tests.support.report_picture RUN` draws the top of a run's report as the README's picture.

It needs Chromium.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from mindspeed_rl_port.tracking.report import Report
from tests.support.pages import DOCS

WIDTH, HEIGHT, COLOURS = 1180, 454, 64
# The page is our own and fetches nothing. Chromium's sandbox does not start as root or in most containers.
OPTIONS = ("--headless", "--no-sandbox", "--hide-scrollbars", "--disable-lcd-text")
OFFLINE = ("--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND")


def main(run: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        page, shot = Path(folder, "page.html"), Path(folder, "shot.png")
        Report(Path(run), file=page).write()
        files = (f"--user-data-dir={folder}/profile", f"--screenshot={shot}", page.as_uri())
        size = f"--window-size={WIDTH},{2 * HEIGHT}"
        subprocess.run(["chromium", *OPTIONS, *OFFLINE, size, *files], check=True, capture_output=True)
        top = Image.open(shot).convert("RGB").crop((0, 0, WIDTH, HEIGHT))
        top.quantize(COLOURS, Image.Quantize.FASTOCTREE).save(DOCS / "report.png", optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
