"""Making a request: waiting out a rate limit, and turning a refusal into a message that gives the reason."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import sleep, time
from typing import Any, TypeVar

from ductile.errors import DuctileError, InputError
from ductile.hub.address import Address
from ductile.redaction import redact

T = TypeVar("T")

RETRIES = 5
LONGEST_WAIT_SECONDS = 900  # The Hub counts requests over five minutes.


def ask(address: Address, what: str, request: Callable[[], T]) -> T:
    """Make a request about a repository. `what` is its role in messages, such as "adapter"."""
    try:
        return with_retries(request)
    except DuctileError:
        raise
    except Exception as error:  # The client raises classes of its own, of its HTTP library and of the OS.
        raise InputError(explain(error, address, what)) from error


def with_retries(request: Callable[[], T]) -> T:
    """Repeat a request that gets HTTP status 429, each time after the wait that the server asks for."""
    for attempt in itertools.count():
        try:
            return request()
        except Exception as error:
            status, headers = _reply(error)
            if status != 429 or attempt == RETRIES or (seconds := _wait(headers, attempt)) > LONGEST_WAIT_SECONDS:
                raise
        logging.getLogger("ductile").warning("The server's rate limit is reached. Trying again in %.0f s.", seconds)
        sleep(seconds)
    raise AssertionError


def _wait(headers: Any, attempt: int) -> float:
    """Return the seconds that a reply asks for. Without any, the waits double."""
    asked = []
    # All of the Hub's replies have this header. It is the cause of a 429 only if no request remains.
    if match := re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})", headers.get("RateLimit", "")):
        asked.append(float(match[1]))
    if re.fullmatch(r"[0-9]{1,9}", after := headers.get("Retry-After", "").strip()):
        asked.append(float(after))
    with suppress(ValueError):
        asked.append(max(parsedate_to_datetime(after).timestamp() - time(), 0))
    return max(asked) + 1 if asked else 2.0**attempt  # The server has rounded to whole seconds.


def explain(error: BaseException, address: Address, what: str) -> str:
    """Return why a request failed, and what to do about it."""
    from huggingface_hub import constants, errors, get_token

    def caused_by(kind: type[Exception]) -> bool:
        return any(isinstance(cause, kind) for cause in _causes(error))

    (status, headers), subject = _reply(error), f"the {what} {address.name}"
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if caused_by(errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{address.repo}"
        if status == 403:
            return f"{subject} is gated, and your account or token has no access to it yet. Ask for access at {page}"
        return f"{subject} is gated. Ask for access at {page}, and then {log_in}"
    if caused_by(errors.RevisionNotFoundError):
        return f"{subject} has no branch, tag or commit {address.revision or 'main'} on huggingface.co"
    if headers.get("X-Error-Code") == "EntryNotFound":
        return f"{subject} has no such file"
    if caused_by(errors.HFValidationError):
        return f"{subject} is not a folder, nor a valid name on huggingface.co, such as owner/name"
    if status == 401 and "credentials" in headers.get("X-Error-Message", ""):
        return f"huggingface.co refuses your token, so {subject} cannot be read. To renew it, {log_in}"
    if status == 401 or caused_by(errors.RepositoryNotFoundError):
        # The Hub answers alike for a private repository and for one that does not exist.
        advice = "check that your token may read it" if get_token() else log_in
        missing = f"{subject} is not a folder, and was not found on huggingface.co"
        return f"{missing}. Check its spelling. If it is private, {advice}"
    subject = f"the {what} {address}"
    if caused_by(errors.OfflineModeIsEnabled):
        return f"{subject} is not a folder, nor wholly in {constants.HF_HUB_CACHE}. Unset HF_HUB_OFFLINE to download it"
    if status == 429:
        advice = "Try again later" + ("" if get_token() else f". For a higher limit, {log_in}")
        return f"{subject} cannot be downloaded, because huggingface.co's rate limit is reached. {advice}"
    *_, cause = (cause for cause in _causes(error) if str(cause) or cause is error)
    reason = f"HTTP status {status}" if status else " ".join(redact(str(cause)).split())[:300] or type(cause).__name__
    said = f" ({headers['X-Error-Message']:.200})" if "X-Error-Message" in headers else ""
    return f"{subject} is not a folder, and cannot be had from huggingface.co: {reason}{said}"


def has_reply(error: BaseException) -> bool:
    """Whether an error goes back to a server's reply."""
    return _reply(error)[0] is not None


def _reply(error: BaseException) -> tuple[int | None, Any]:
    """Return the HTTP status and headers behind an error of the Hub's client, or of fsspec's."""
    for cause in _causes(error):
        if (response := getattr(cause, "response", None)) is not None and hasattr(response, "status_code"):
            return response.status_code, response.headers
        if isinstance(status := getattr(cause, "status", None), int):
            return status, getattr(cause, "headers", None) or {}
    return None, {}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
