"""Ships the top-level configs/ inside the package. Everything else is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

CONFIGS = "mindspeed_rl_port.configs"

setup(
    packages=[
        *find_namespace_packages(include=["mindspeed_rl_port", "mindspeed_rl_port.*"]),
        CONFIGS,
        *(f"{CONFIGS}.{folder}" for folder in find_namespace_packages("configs")),
    ],
    package_dir={CONFIGS: "configs"},
    package_data={"": ["*.yaml", "*.jinja", "*.jsonl", "py.typed"]},
)
