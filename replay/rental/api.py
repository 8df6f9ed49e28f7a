"""A provider's HTTP API, with the manners that all of them expect."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import tenacity

from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.rental.provider import AnswerLost, NotCreated

_PATIENCE_S = 60
_BACK_OFF = tenacity.wait_exponential(0.5, max=10)


class _Transient(Exception):
    def __init__(self, problem: str, retry_after_s: float = 0) -> None:
        super().__init__(problem)
        self.retry_after_s = retry_after_s


def _wait_s(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    return max(_BACK_OFF(state), min(getattr(error, "retry_after_s", 0), _PATIENCE_S))


@dataclass(frozen=True)
class Api:
    name: str
    url: str
    key: str = field(repr=False)

    def client(self, timeout_s: float = 30) -> httpx.Client:
        local = httpx.URL(self.url).host == "127.0.0.1"  # no proxy would reach it
        headers = {"Authorization": f"Bearer {self.key}"}
        verify = self.url.startswith("https")  # loading the certificates takes longer than a plain call
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=timeout_s, trust_env=not local, verify=verify
        )

    def request(self, method: str, path: str, **details: Any) -> httpx.Response:
        """The answer to a call, which is repeated while that is safe and could help."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            wait=_wait_s,
            stop=tenacity.stop_after_delay(_PATIENCE_S),
            reraise=True,
        )
        try:
            return retrying(self._once, method, path, details)
        except _Transient as problem:
            failure = NotCreated if method == "POST" else RunError
            raise failure(
                f"{self.name} does not answer {method} {path} ({problem}). Try again later."
            ) from None

    def _once(self, method: str, path: str, details: dict[str, Any]) -> httpx.Response:
        try:
            with self.client() as http:
                response = http.request(method, path, **details)
        except httpx.HTTPError as error:
            problem = _Transient(type(error).__name__)
            taken = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        else:
            if response.status_code in (401, 403) and method != "POST":
                raise InputError(
                    f"{self.name} refused the API key ({self.problem(response)}). Give one that may read and "
                    "write machines."
                )
            if response.status_code < 500 and response.status_code != 429:
                return response
            problem, taken = (
                _Transient(self.problem(response), _retry_after_s(response)),
                response.status_code != 429,
            )
        raise AnswerLost(str(problem)) if method == "POST" and taken else problem

    def body(self, response: httpx.Response) -> Any:
        """The JSON of an answer that must be a success."""
        with suppress(ValueError):
            if response.is_success:
                return response.json()
        raise RunError(f"{self.name} answered {response.url.path} with {self.problem(response)}.")

    def problem(self, response: httpx.Response) -> str:
        """An error's status and text, fit for a log."""
        text = response.text
        with suppress(ValueError, KeyError, TypeError):
            text = " ".join([response.json()["detail"], *(response.json().get("errors") or ())])
        if response.is_success:  # a machine's record holds its environment
            text = "not the expected JSON"
        text = re.sub(r"\s+", " ", text.replace(self.key, "***"))
        return f"HTTP {response.status_code}: {text[:300]}"


def _retry_after_s(response: httpx.Response) -> float:
    text = response.headers.get("Retry-After", "")
    with suppress(ValueError, TypeError):
        return (
            int(text)
            if text.isdecimal()
            else (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
        )
    return 0
