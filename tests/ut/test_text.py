import pytest

from mindspeed_rl_port.text import encoding_of

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")


@pytest.mark.parametrize(
    ("text", "encodings"),
    [
        ("load: /data/模型/千问\n", (*UNICODE, "gb18030")),
        ("system_prompt: Größe und café\n", (*UNICODE, "cp1252")),
        ("→→→§§§±±", UNICODE),
        ("", UNICODE),
    ],
)
def test_text_comes_back(text, encodings):
    for content in (text.encode(encoding) for encoding in encodings):
        assert content.decode(encoding_of(content)).removeprefix("\ufeff") == text
