"""One config, clean and as editors save it."""

CLEAN = """\
megatron_training:
  load: 模型
  save: "2024_01"
  seed: 123
  lr: 1.0e-6
  split: 9,1,0
rl_config:
  verifier_function:
  - format
"""
UNTIDY = {
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gbk comment": "# 学习率\n".encode("gbk") + CLEAN.encode(),
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t").encode(),
    "trailing tabs": CLEAN.replace("\n", " \t\n\t\n").encode(),
    "pasted": CLEAN.replace(" ", "\xa0").encode(),
    "markers": f"# @author A N Other\n---\n{CLEAN}---\n".encode(),
    "numbers": CLEAN.replace("123", "0123").replace("1.0e-6", "1E-6").replace('"', "").encode(),
    "aliases": CLEAN.replace("  seed: 123", "  <<: &a {seed: 123}").encode() + b"actor_config: *a",
}
