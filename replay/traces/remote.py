"""Object stores and web servers, through fsspec. A failure is worth another try or the user's to fix."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from tracefit.replay.core.errors import InputError, RunError, TracefitError

T = TypeVar("T")

ATTEMPTS, FIRST_WAIT_S = 3, 1.0
# Each scheme's extra, and where its library finds credentials.
_AZURE = ("azure", "AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME and a login")
_GOOGLE = ("gcs", "GOOGLE_APPLICATION_CREDENTIALS or the gcloud login")
_WEB = ("https", "the link, which may have expired")
_SCHEMES = {
    "s3": ("s3", "the AWS credentials, AWS_REGION and AWS_ENDPOINT_URL"),
    **dict.fromkeys(("gs", "gcs"), _GOOGLE),
    **dict.fromkeys(("az", "abfs", "abfss"), _AZURE),
    **dict.fromkeys(("https", "http"), _WEB),
}
_PROMETHEUS = "that $PROMETHEUS_TOKEN holds its token, if it needs one"
_ASK_AGAIN = (408, 409, 429)
_NO_ACCESS = r"^\w*(Credential|Authentication|ParamValidation|ProfileNotFound)|^OSError: Forbidden"


class Unavailable(InputError):
    """A log could not be fetched. That is no fault of its content, so it may be read another day."""


def missing_extra(what: str, extra: str) -> InputError:
    """The refusal of something that needs a library which is not installed."""
    return InputError(f"{what} needs the {extra} extra. Add it with: pip install 'tracefit[{extra}]'")


def is_url(location: object) -> bool:
    """Whether a location is remote."""
    return bool(re.match(r"[A-Za-z][\w+]+://", str(location)))


def is_web(url: str) -> bool:
    """Whether a URL is a link to one file, with no listing around it."""
    return url.startswith(("http://", "https://"))


def public_name(text: str) -> str:
    """Remove the passwords and signatures from any link in a text."""
    text = re.sub(r"(\w://)[^/@\s:]*:\S*@", r"\1", text)  # a secret key may have a slash in it
    text = re.sub(r"(\w://[^?\s]*)\?\S*=\S*", r"\1", text)
    return re.sub(r"(https?://)(?:[^/@\s]*@)?([^?#\s]*)\S*", r"\1\2", text)


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it. Nothing is cached, as new files keep coming."""
    import fsspec

    scheme = url.partition("://")[0]
    if scheme not in _SCHEMES:
        raise InputError(f"{scheme}:// cannot be read. Use s3://, gs://, az:// or https://, or a local file.")
    if not is_web(url) and public_name(url) != url:
        access = _SCHEMES[scheme][1]
        raise InputError(f"{public_name(url)} has credentials in its URL. Take them out, and use {access}.")
    try:
        # A signed link must go out as it was given, so it is not quoted again.
        signed = {"encoded": True} if is_web(url) and "?" in url else {}
        fs, path = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True, **signed)
    except ImportError:
        raise missing_extra(f"{scheme}://", _SCHEMES[scheme][0]) from None
    return fs, path


def remotely(url: str, work: Callable[[], T]) -> T:
    """Do `work` on a URL, and retry transient failures. If they last, raise a RunError, which flows retry."""
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(multiplier=FIRST_WAIT_S),
        reraise=True,
    )
    try:
        return retrying(work)
    except TracefitError:
        raise
    except Exception as error:  # each cloud's library has errors of its own
        cause = public_name(f"{url} ({type(error).__name__}: {str(error).strip()[:300]} )").replace(" )", ")")
        if _is_transient(error):
            raise RunError(f"Cannot reach {cause}, after {ATTEMPTS} tries. Try again later.") from None
        access = _PROMETHEUS if url.startswith("prometheus+") else _SCHEMES[url.partition("://")[0]][1]
        raise Unavailable(f"Cannot use {cause}. Check the location, and {access}.") from None


def http_status(error: BaseException) -> int | None:
    """The status of the failed reply behind an error of any cloud's library."""
    if isinstance(reply := getattr(error.__cause__ or error, "response", None), dict):  # botocore's
        status: int = reply.get("ResponseMetadata", {}).get("HTTPStatusCode") or 0
        return status if status >= 400 else None
    statuses = (
        getattr(each, name, None) for each in (error, reply) for name in ("status", "status_code", "code")
    )
    return next((code for code in statuses if isinstance(code, int) and code >= 400), None)


def _is_transient(error: BaseException) -> bool:
    """Whether another try may succeed. A refusal or a fault in the settings would come again."""
    if not isinstance(error, Exception) or isinstance(error, TracefitError):
        return False
    if status := http_status(error):
        return status >= 500 or status in _ASK_AGAIN
    wrong = isinstance(error, FileNotFoundError | PermissionError | ValueError | TypeError)
    return not wrong and not re.search(_NO_ACCESS, f"{type(error).__name__}: {error}")
