"""From `storage_options` and the environment to obstore's arguments; and error texts without the secrets in them."""

import html
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_ENVIRONMENT_PREFIX = {"s3": "aws_", "gs": "google_", "az": "azure_"}
_CLIENT_KEY = re.compile(
    r"allow_http|allow_invalid_certificates|(connect_|read_|pool_idle_)?timeout|default_content_type|http[12]_only"
    r"|http2_keep_alive_(interval|timeout|while_idle)|http2_max_frame_size|pool_max_idle_per_host"
    r"|proxy_(url|ca_certificate|excludes)|randomize_addresses|user_agent"
)
_STRUCTURED = ("client_options", "retry_config", "credential_provider")
_SECRET = re.compile(r"secret|token|password|(access|account|master|encryption|customer|sas)_key")


def _environment(scheme: str) -> dict[str, str]:
    prefix = _ENVIRONMENT_PREFIX[scheme]
    return {key.lower()[len(prefix) :]: value for key, value in os.environ.items() if key.lower().startswith(prefix)}


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The store's own settings, whether they came as keywords or in `config`."""
    flat = {**(options.get("config") or {}), **options}
    return {key.lower(): value for key, value in flat.items() if key not in (*_STRUCTURED, "config")}


def store_arguments(scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """obstore forgets the environment's client settings once it is given any, so they are carried over here."""
    inherited = _environment(scheme)
    client: dict[str, Any] = {key: value for key, value in inherited.items() if _CLIENT_KEY.fullmatch(key)}
    config, endpoint = {}, None
    for key, value in _given(options).items():
        bare = key.removeprefix(_ENVIRONMENT_PREFIX[scheme])
        if _CLIENT_KEY.fullmatch(bare):
            client[bare] = value  # among the store's settings, it would make obstore panic
        elif value is not None:
            config[key] = value
            endpoint = value if bare in ("endpoint", "endpoint_url") else endpoint
    if scheme == "s3" and endpoint and "endpoint_url_s3" in inherited:
        config.setdefault("aws_endpoint_url_s3", endpoint)  # or the variable would beat the argument
    if scheme == "s3" and inherited.get("ca_bundle"):
        client["root_certificate"] = Path(inherited["ca_bundle"]).read_bytes()
    for settings in (config, inherited):
        if urls := [
            str(value) for key, value in settings.items() if re.search(r"(endpoint(_url(_s3)?)?|base_url)$", key)
        ]:
            client.setdefault("allow_http", any(url.startswith("http://") for url in urls))
            break
    client |= options.get("client_options") or {}
    return {key: options.get(key) for key in _STRUCTURED} | {"config": config, "client_options": client}


def _secrets(scheme: str, options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in (*_environment(scheme).items(), *_given(options).items()):
        if _SECRET.search(key) and len(text := str(value).strip()) >= 6:
            yield text


def describe(error: BaseException, scheme: str, options: Mapping[str, Any]) -> str:
    """Stores echo signed requests in their errors, and obstore quotes URLs with their signatures."""
    text, _, details = str(error).partition("\n\nDebug source")
    text, *body = re.split(r"\ufeff?<\?xml|<Error", text, maxsplit=1)
    if body:
        text += " ".join(html.unescape(one) for one in re.findall(r"<(?:Code|Message)>([^<\n]*)", body[0]))
    if causes := re.findall(r'message: "([^"\n]*)"|(TimedOut)|(InvalidCertificate)', details):
        text += f" ({''.join(causes[-1])})"
    for secret in sorted(_secrets(scheme, options), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = re.sub(r"(https?://)(?:[^/\s]*@)?([^?\s]*)(?:\?\S*)?", r"\1\2", text)
    return " ".join(text.split())[:600]
