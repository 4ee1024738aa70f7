"""From `storage_options` and the environment to obstore's arguments; and error texts without the secrets in them."""

import html
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_ENVIRONMENT_PREFIX = {"s3": "aws_", "gs": "google_", "az": "azure_"}
# The settings that obstore wants in `client_options`.
_CLIENT_KEY = re.compile(
    r"allow_http|allow_invalid_certificates|(connect_|read_|pool_idle_)?timeout|default_content_type|http[12]_only"
    r"|http2_keep_alive_(interval|timeout|while_idle)|http2_max_frame_size|pool_max_idle_per_host"
    r"|proxy_(url|ca_certificate|excludes)|randomize_addresses|user_agent"
)
# The options that are arguments of their own.
_STRUCTURED = ("client_options", "retry_config", "credential_provider")
_ENDPOINT_KEY = re.compile(r"(endpoint(_url(_s3)?)?|base_url)$")
_SECRET = re.compile(r"secret|token|password|(access|account|master|encryption|customer|sas)_key")


def _environment(scheme: str) -> dict[str, str]:
    """The store's variables, in lower case and without their prefix."""
    prefix = _ENVIRONMENT_PREFIX[scheme]
    return {key.lower()[len(prefix) :]: value for key, value in os.environ.items() if key.lower().startswith(prefix)}


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The store's own settings, whether they came as keywords or in `config`."""
    flat = {**(options.get("config") or {}), **options}
    return {key.lower(): value for key, value in flat.items() if key not in (*_STRUCTURED, "config")}


def store_arguments(scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments for obstore's store. Setting by setting, the options come before the environment."""
    environment = _environment(scheme)
    # obstore forgets the environment's client settings once it is given any, so they are carried over.
    client: dict[str, Any] = {key: value for key, value in environment.items() if _CLIENT_KEY.fullmatch(key)}
    config = {}
    endpoint = None
    for key, value in _given(options).items():
        bare_key = key.removeprefix(_ENVIRONMENT_PREFIX[scheme])
        if _CLIENT_KEY.fullmatch(bare_key):
            client[bare_key] = value  # among the store's settings, it would make obstore panic
        elif value is not None:
            config[key] = value
            if bare_key in ("endpoint", "endpoint_url"):
                endpoint = value
    if scheme == "s3" and endpoint and "endpoint_url_s3" in environment:
        config.setdefault("aws_endpoint_url_s3", endpoint)  # or the variable would beat the argument
    if scheme == "s3" and environment.get("ca_bundle"):
        client["root_certificate"] = Path(environment["ca_bundle"]).read_bytes()
    endpoints = _endpoints(config) or _endpoints(environment)
    if endpoints:
        client.setdefault("allow_http", any(url.startswith("http://") for url in endpoints))
    client |= options.get("client_options") or {}
    return {key: options.get(key) for key in _STRUCTURED} | {"config": config, "client_options": client}


def _endpoints(settings: Mapping[str, Any]) -> list[str]:
    return [str(value) for key, value in settings.items() if _ENDPOINT_KEY.search(key)]


def _secrets(scheme: str, options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in (*_environment(scheme).items(), *_given(options).items()):
        text = str(value).strip()
        if _SECRET.search(key) and len(text) >= 6:  # a shorter one would also match ordinary words
            yield text


def describe(error: BaseException, scheme: str, options: Mapping[str, Any]) -> str:
    """One line that tells an error of obstore's, without secrets.

    Stores echo signed requests in their errors, and obstore quotes URLs with their signatures.
    """
    text = _summary(str(error))
    for secret in sorted(_secrets(scheme, options), key=len, reverse=True):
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
