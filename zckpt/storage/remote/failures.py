"""obstore's errors as OSError, in one line, with a remedy where one is known and without secrets."""

import errno
import html
import re
from collections.abc import Mapping
from typing import Any

from obstore import exceptions

from zckpt.storage.base import WrongSizeError
from zckpt.storage.remote.config import secrets_in

# What an error may say, and what helps then.
_REMEDIES = {
    r"redirect without LOCATION|<Code>(AuthorizationHeaderMalformed|IllegalLocationConstraintException)<": (
        "The bucket seems to lie in another region: set `region` in storage_options, or AWS_REGION"
    ),
    r"<Code>(ExpiredToken|TokenRefreshRequired)<": (
        "The session token has expired. For a job that outlasts one, pass a `credential_provider` in storage_options, "
        "whose `ttl` ends before its credentials do"
    ),
    r"status code: (503|429)|<Code>SlowDown<": (
        "The store went on throttling, or is unavailable. Send it fewer requests, with packed=True or a lower "
        "ZCKPT_THREADS, or wait longer, with `retry_config` in storage_options"
    ),
    r"<Code>RequestTimeout<": "The upload stalled on its way to the store: check the network, or lower ZCKPT_THREADS",
}


def translated(error: Exception, bucket_url: str, key: str, options: Mapping[str, Any]) -> OSError:
    """The error of a request for `key`. Its number is ENOSYS if the store does not implement that request."""
    text = str(error)
    url = f"{bucket_url}/{key}"
    if re.search("<Code>(NoSuchBucket|ContainerNotFound)<", text):
        return OSError(errno.EIO, "The bucket does not exist", bucket_url)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such object", url)
    if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return FileExistsError(errno.EEXIST, "The object exists or has changed", url)
    if re.search("status code: 416|<Code>InvalidRange<", text):
        return WrongSizeError("it ends before the bytes that were asked for")
    sentences = [describe(error, bucket_url.partition(":")[0], options).rstrip(".: ")]
    sentences += [remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, text)]
    return OSError(_number_of(text), ". ".join(sentences), url)


def _number_of(text: str) -> int:
    if re.search("status code: 40[13]", text):
        return errno.EACCES
    if re.search("status code: 501|<Code>NotImplemented<", text):
        return errno.ENOSYS
    return errno.EIO


def is_panic(error: BaseException) -> bool:
    """Whether this is a Rust panic. That is no Exception, so it would pass by the code that tells the other ranks."""
    return type(error).__name__ == "PanicException"


def describe(error: BaseException, scheme: str, options: Mapping[str, Any]) -> str:
    """One line that tells an error of obstore's, without secrets.

    Stores echo signed requests in their errors, and obstore quotes URLs with their signatures.
    """
    text = _summary(str(error))
    for secret in sorted(secrets_in(scheme, options), key=len, reverse=True):
        text = text.replace(secret, "***")
    # A URL loses its user, password and query.
    text = re.sub(r"(https?://)(?:[^/\s]*@)?([^?\s]*)(?:\?\S*)?", r"\1\2", text)
    return " ".join(text.split())[:600]


def _summary(message: str) -> str:
    """obstore's own words, the code and message of the store's XML answer, and the innermost cause."""
    text, _, details = message.partition("\n\nDebug source")
    text, *answer = re.split(r"\ufeff?<\?xml|<Error", text, maxsplit=1)
    if answer:
        text += " ".join(map(html.unescape, re.findall(r"<(?:Code|Message)>([^<\n]*)", answer[0])))
    causes = re.findall(r'message: "([^"\n]*)"|(TimedOut)|(InvalidCertificate)', details)
    if causes:
        text += f" ({''.join(causes[-1])})"
    return text
