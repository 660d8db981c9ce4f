"""Which cloud this machine is in, from its firmware's files and never from the network."""

import re
from collections.abc import Mapping
from pathlib import Path

from resilient.errors import ConfigError
from resilient.notices import azure, ec2, google
from resilient.notices.polling import Source

_SOURCES = {"google": google.sources, "ec2": ec2.sources, "azure": azure.sources}
_SYS = Path("/sys")
_MARKS = [
    ("google", "class/dmi/id/product_name", rb"Google"),
    ("azure", "class/dmi/id/chassis_asset_tag", rb"7783-7084-3265-9085-8269-3286-77"),
    ("ec2", "class/dmi/id/sys_vendor", rb"Amazon EC2"),
    ("ec2", "class/dmi/id/board_asset_tag", rb"i-[0-9a-f]{8,17}$"),
    ("ec2", "hypervisor/uuid", rb"(?i)ec2"),
]


def detect(environ: Mapping[str, str]) -> str:
    """One of "google", "ec2", "azure" and "none"."""
    if given := environ.get("RESILIENT_CLOUD"):
        if given.lower() not in (*_SOURCES, "none"):
            raise ConfigError(f"RESILIENT_CLOUD must be none, google, ec2 or azure, not {given!r}.")
        return given.lower()
    return next((cloud for cloud, file, mark in _MARKS if re.match(mark, _read(file))), "none")


def sources(environ: Mapping[str, str]) -> list[Source]:
    cloud = detect(environ)
    return _SOURCES[cloud](environ) if cloud in _SOURCES else []


def _read(file: str) -> bytes:
    try:
        return (_SYS / file).read_bytes()
    except OSError:
        return b""
