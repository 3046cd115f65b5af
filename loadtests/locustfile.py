"""Users that send a mix of the four tasks over HTTP and gRPC, and check each answer.

`python -m loadtests.load` runs them. A refusal with 429 is listed as "refused", and is no failure.
"""

import gc
import json
import math
import random
import time
from functools import cache
from pathlib import Path
from typing import Any

import gevent
import grpc
from grpc.experimental import gevent as grpc_gevent
from locust import FastHttpUser, User, events, task
from locust.exception import StopUser

from maskwell.service.rpc.messages import SERVICE, message_class, shaped

gevent.get_hub().threadpool.maxsize = 1000  # each gRPC call in flight takes one; there are 10
grpc_gevent.init_gevent()

_PATIENCE_S = 30  # after this, a request is unanswered
_outcomes: list[dict[str, Any]] = []


@events.init_command_line_parser.add_listener
def add_options(parser: Any) -> None:
    parser.add_argument("--cases", help="JSON: requests, with the right answer to each")
    parser.add_argument("--outcomes", help="JSON to write: what became of each request")
    parser.add_argument("--grpc-host")
    parser.add_argument("--pace", type=float, default=0, help="a user's requests a second")
    parser.add_argument("--requests", type=float, default=math.inf, help="send this many")
    parser.add_argument("--seconds", type=float, help="and send for this long at most")


def has_sent_all(options: Any) -> bool:
    seconds = time.perf_counter() - _outcomes[0]["at"] if _outcomes else 0
    return seconds > options.seconds or len(_outcomes) >= options.requests


@events.test_start.add_listener
def quit_after_the_last_answer(environment: Any) -> None:
    """Locust's own stop can kill a user that has just sent a request."""

    def watch() -> None:
        while not has_sent_all(environment.parsed_options):
            gevent.sleep(0.2)
        while not all("seconds" in each for each in _outcomes):
            gevent.sleep(0.2)
        environment.runner.quit()

    gevent.spawn(watch)
    gc.freeze()  # a full collection here would be counted against the server


@events.quitting.add_listener
def write_outcomes(environment: Any) -> None:
    Path(environment.parsed_options.outcomes).write_text(json.dumps(_outcomes), "utf-8")


@cache
def read_cases(path: str) -> list[dict[str, Any]]:
    return json.loads(Path(path).read_text("utf-8"))


@cache
def open_channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address)


class Caller(User):
    abstract = True
    protocol = ""

    def on_start(self) -> None:
        self._options = self.environment.parsed_options
        self._due = time.monotonic()
        gevent.sleep(self.wait_time())

    def wait_time(self) -> float:
        """Poisson arrivals. A user that has fallen behind catches up, so the offer stays level."""
        if not self._options.pace:
            return 0
        self._due += random.expovariate(self._options.pace)
        return max(self._due - time.monotonic(), 0)

    def send(self, case: dict[str, Any]) -> tuple[str, bool]:
        """ "ok", the error_type or "" for no answer; and whether the result is the right one."""
        raise NotImplementedError

    @task
    def ask(self) -> None:
        if has_sent_all(self._options):
            raise StopUser
        case, started = random.choice(read_cases(self._options.cases)), time.perf_counter()
        _outcomes.append(noted := {"call": case["call"], "cost_s": case["cost_s"], "at": started})
        outcome, is_right = self.send(case)
        noted |= {"outcome": outcome or None, "seconds": time.perf_counter() - started}
        name, fault = case["call"], None
        if outcome == "overloaded":
            name = "refused"
        elif case["result"] is None and outcome == "invalid_input":
            name = "bad input"
        elif not is_right:
            fault = AssertionError("a wrong answer" if outcome == "ok" else outcome or "no answer")
        self.environment.events.request.fire(
            request_type=self.protocol,
            name=name,
            response_time=1000 * noted["seconds"],
            response_length=0,
            exception=fault,
        )


class HttpCaller(Caller, FastHttpUser):
    protocol, weight = "HTTP", 3
    network_timeout = connection_timeout = _PATIENCE_S

    def send(self, case: dict[str, Any]) -> tuple[str, bool]:
        body = {"inputs": [case["input"]], "parameters": case["parameters"]}
        # Outside a `with`, a caught response is not counted, which leaves that to `ask`.
        reply = self.client.post(f"/models/{case['model']}", json=body, catch_response=True)
        if reply.status_code == 200:
            return "ok", reply.json() == [case["result"]]
        return (reply.json()["error_type"] if reply.text else ""), False


class GrpcCaller(Caller):
    protocol, weight = "gRPC", 1

    def send(self, case: dict[str, Any]) -> tuple[str, bool]:
        method = SERVICE.methods_by_name[case["call"]]
        request, reply = message_class(method.input_type), message_class(method.output_type)
        call = open_channel(self._options.grpc_host).unary_unary(
            f"/{SERVICE.full_name}/{method.name}", request.SerializeToString, reply.FromString
        )
        item = {"text": case["input"]} if method.name == "Classify" else case["input"]
        try:
            asked = request(model=case["model"], inputs=[item], **case["parameters"])
            found = call(asked, _PATIENCE_S)
        except grpc.RpcError as error:
            return dict(error.trailing_metadata() or ()).get("error-type", ""), False
        kind = reply.DESCRIPTOR.fields[0].message_type
        return "ok", case["result"] is not None and found == reply(
            results=[shaped(case["result"], kind)]
        )
