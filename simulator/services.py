"""Stand-ins, on loopback, for the services that the example rewards and the built-in tools call."""

import json
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class Service(ThreadingHTTPServer):
    """Answers each JSON POST after `seconds`, but for a share of them, which it refuses with `refusal`."""

    request_queue_size = 1024

    def __init__(self, answer: Callable[[Any], Any], seconds: float, refused_share: float, seed: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer, self.seconds, self.refused_share = answer, seconds, refused_share
        self.refusal = 429
        self.retry_after: str | None = None
        self.requests: list[Any] = []
        self.calls = self.refused = self.in_flight = self.most_in_flight = 0
        self.lock, self.random = threading.Lock(), random.Random(seed)


class _Handler(BaseHTTPRequestHandler):
    server: Service
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        service, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with service.lock:
            is_refused = service.random.random() < service.refused_share
            service.calls += 1
            service.requests.append(request)
            service.refused += is_refused
            service.in_flight += 1
            service.most_in_flight = max(service.most_in_flight, service.in_flight)
        time.sleep(service.seconds)
        body = json.dumps({"error": "slow down"} if is_refused else service.answer(request)).encode()
        with service.lock:
            service.in_flight -= 1
        self.send_response(service.refusal if is_refused else 200)
        if is_refused and service.retry_after:
            self.send_header("Retry-After", service.retry_after)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: Any) -> None:
        """Says nothing."""


@contextmanager
def serving(
    answer: Callable[[Any], Any], seconds: float = 0, refused_share: float = 0, seed: int = 0
) -> Iterator[Service]:
    with Service(answer, seconds, refused_share, seed) as service:
        threading.Thread(target=service.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()


def judge_by_length(request: Any) -> Any:
    """A chat completion whose score is the length of the reply, modulo 11. It quotes the reply first."""
    reply = json.loads(request["messages"][-1]["content"])["conversation"][-1]["content"]
    verdict = f"It says: {reply}\n**Score:** {len(reply) % 11}"
    return {"choices": [{"message": {"role": "assistant", "content": verdict}}]}


def run_code(request: Any) -> Any:
    """Answers as SandboxFusion does, but isolates nothing. Give it only code that you wrote."""
    try:
        command = [sys.executable, "-I", "-c", request["code"]]
        run = subprocess.run(command, capture_output=True, text=True, timeout=request["run_timeout"])
    except subprocess.TimeoutExpired:
        return {
            "status": "Failed",
            "run_result": {"status": "TimeLimitExceeded", "stdout": None, "stderr": None},
        }
    result = {"status": "Finished", "return_code": run.returncode, "stdout": run.stdout, "stderr": run.stderr}
    return {"status": "Failed" if run.returncode else "Success", "run_result": result}


def retrieve_from(documents: list[str]) -> Callable[[Any], Any]:
    """Answers as Search-R1's server does, with the documents that contain each query."""

    def hits(query: str) -> list[Any]:
        return [{"document": {"contents": text}, "score": 1.0} for text in documents if query in text]

    return lambda request: {"result": [hits(query)[: request["topk"]] for query in request["queries"]]}
