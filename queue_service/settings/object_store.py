"""Create obstore's client for a URL. Nothing here touches the network."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from obstore.store import ObjectStore

# obstore takes HTTP options separately, and panics if one is among the store's options.
_HTTP_OPTIONS = frozenset(
    """allow_http allow_invalid_certificates connect_timeout default_content_type http1_only
    http2_only http2_keep_alive_interval http2_keep_alive_timeout http2_keep_alive_while_idle
    http2_max_frame_size pool_idle_timeout pool_max_idle_per_host proxy_url proxy_ca_certificate
    proxy_excludes randomize_addresses read_timeout root_certificate timeout user_agent""".split()  # noqa: SIM905
)
_SHORTEST_SECRET = 6
_MAX_CAUSE_CHARACTERS = 300


def open_client(url: str, options: Mapping[str, str]) -> "ObjectStore":
    from obstore.store import from_url

    http: Any = {name: value for name, value in options.items() if name in _HTTP_OPTIONS}
    own: Any = {name: value for name, value in options.items() if name not in _HTTP_OPTIONS}
    if any(endpoint.startswith("http://") for endpoint in endpoints(options)):
        http.setdefault("allow_http", True)
    # By default obstore retries for three minutes, but the callers have their own retry loops.
    retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=5)}
    return from_url(url, config=own, client_options=http or None, retry_config=retries)


def endpoints(options: Mapping[str, str]) -> list[str]:
    return [value for name, value in options.items() if re.search(r"endpoint(_url)?$", name)]


def cause_of(error: Exception, options: Mapping[str, str]) -> str:
    """Describe an error without option values, URL queries or reply bodies, which may be secret."""
    text = str(error).partition("\n\nDebug source")[0]
    code = re.search(r"<Code>(\w+)</Code>", text)
    for name, value in sorted(options.items(), key=lambda option: -len(option[1])):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"[{name}]")
    text = re.sub(r'\?\S+|".*"', "…", re.split(r"[<{\n]", text)[0])
    text = text[:_MAX_CAUSE_CHARACTERS].rstrip(": ") or type(error).__name__
    return f"{text} ({code[1]})" if code else text
