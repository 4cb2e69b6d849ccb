"""A reward for Python code: a row's unit tests, run by a sandbox service with SandboxFusion's /run_code.

The trainer's grading processes are no sandbox. They have your rights, so never run a model's code in them.

    export SANDBOX_URL=http://127.0.0.1:8080/run_code

    rl_config:
      verifier_function: [examples/code_tests.py:passes_tests]
      verifier_retries: 5

A row looks like {"prompt": "Write add(a, b).", "tests": ["assert add(1, 2) == 3"]}.
"""

import os
import re
import secrets

import httpx2

URL = os.environ["SANDBOX_URL"]
RUN_SECONDS = 10  # keep rl_config.verifier_timeout well above this
client = httpx2.AsyncClient(
    limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20), timeout=None
)


async def passes_tests(response: str, label: str, row: dict) -> dict | None:
    if not (tests := row.get("tests")):
        return None  # a row of another task
    answer = response.rpartition("</think>")[2]
    blocks = re.findall(r"^```(?:python3?|py)?[ \t]*\n(.*?)^```", answer, re.DOTALL | re.MULTILINE)
    if not blocks or "<think>" in answer:
        return {"score": 0, "has_code": 0}
    # An exit code of 0 proves nothing, since the code may leave before the tests.
    proof = secrets.token_hex()
    program = "\n".join([blocks[-1], *([tests] if isinstance(tests, str) else tests), f"print('{proof}')"])
    reply = await client.post(URL, json={"code": program, "language": "python", "run_timeout": RUN_SECONDS})
    result = reply.raise_for_status().json()
    if result["status"] == "SandboxError":  # the service's fault, which must not count against the model
        raise RuntimeError(f"the sandbox failed: {result.get('message')}")
    run = result["run_result"]
    passed = run["status"] == "Finished" and proof in (run["stdout"] or "")
    return {"score": passed, "has_code": 1, "stderr": (run["stderr"] or "")[-500:]}
