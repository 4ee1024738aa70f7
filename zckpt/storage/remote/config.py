"""From `storage_options` and the environment to obstore's arguments."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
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
# The options that are not for obstore: both sides of a copy get the same ones.
_FOR_OTHERS = ("http_headers",)
_ENDPOINT_KEY = re.compile(r"(endpoint(_url(_s3)?)?|base_url)$")
_SECRET = re.compile(r"secret|token|password|(access|account|master|encryption|customer|sas)_key")
# botocore renews credentials in their last 15 minutes, at the latest in their last 10.
_BOTO3_TTL = timedelta(minutes=10)


def _environment(scheme: str) -> dict[str, str]:
    """The store's variables, in lower case and without their prefix."""
    prefix = _ENVIRONMENT_PREFIX[scheme]
    return {key.lower()[len(prefix) :]: value for key, value in os.environ.items() if key.lower().startswith(prefix)}


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The store's own settings, whether they came as keywords or in `config`."""
    flat = {**(options.get("config") or {}), **options}
    return {key.lower(): value for key, value in flat.items() if key not in (*_STRUCTURED, *_FOR_OTHERS, "config")}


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
    provider = _with_safe_ttl(options.get("credential_provider"))
    if scheme == "s3" and provider is None:
        provider = _provider_without_token(config, environment)
    return {
        "config": config,
        "client_options": client,
        "retry_config": options.get("retry_config"),
        "credential_provider": provider,
    }


def _with_safe_ttl(provider: Any) -> Any:
    """obstore's provider for boto3 keeps credentials for 30 minutes, though boto3 may hand out some with 10 left."""
    is_boto3 = any(kind.__name__ == "Boto3CredentialProvider" for kind in type(provider).__mro__)
    if is_boto3 and getattr(provider, "ttl", _BOTO3_TTL) > _BOTO3_TTL:
        provider = copy.copy(provider)
        provider.ttl = _BOTO3_TTL
    return provider


def _provider_without_token(config: Mapping[str, Any], environment: Mapping[str, str]) -> Any:
    """A provider of the keys in `config`, if obstore would send them with the session token of other keys."""
    given = {key.removeprefix("aws_"): value for key, value in config.items()}
    tokens = {"session_token", "token"}
    keys = {name: given.get(name) for name in ("access_key_id", "secret_access_key")}
    if not all(keys.values()) or tokens & given.keys() or not tokens & environment.keys():
        return None
    if keys["access_key_id"] == environment.get("access_key_id"):
        return None
    return lambda: {**keys, "token": None, "expires_at": None}


def _endpoints(settings: Mapping[str, Any]) -> list[str]:
    return [str(value) for key, value in settings.items() if _ENDPOINT_KEY.search(key)]


def secrets_in(scheme: str, options: Mapping[str, Any]) -> Iterator[str]:
    """The values in the options and the environment that no error may show."""
    for key, value in (*_environment(scheme).items(), *_given(options).items()):
        text = str(value).strip()
        if _SECRET.search(key) and len(text) >= 6:  # a shorter one would also match ordinary words
            yield text
