"""SageMaker's hosts, one worker on each."""

from pathlib import Path
from typing import Any

from resilient.cluster import peers
from resilient.cluster.found import Environ, Found, addresses, parse_json
from resilient.errors import ConfigError

# The variables come from the sagemaker-training package. An image without it has only this file.
_FILE = Path("/opt/ml/input/config/resourceconfig.json")


def read(environ: Environ) -> Found | None:
    if "SM_HOSTS" in environ or "SM_CURRENT_HOST" in environ:
        names = parse_json(environ.get("SM_HOSTS", "null"), "SM_HOSTS")
        return _found(environ, names, "SM_HOSTS", environ.get("SM_CURRENT_HOST"), "SM_CURRENT_HOST")
    try:
        config = parse_json(_FILE.read_text(errors="replace"), str(_FILE))
    except OSError:
        return None
    fields = config if isinstance(config, dict) else {}
    listed, mine = fields.get("hosts"), fields.get("current_host")
    return _found(environ, listed, f"hosts in {_FILE}", mine, "current_host")


def _found(environ: Environ, names: Any, field: str, mine: Any, my_field: str) -> Found:
    if not isinstance(names, list) or not names or len(set(map(str, names))) < len(names):
        raise ConfigError(f"{field} must be a JSON list of distinct hosts, not {names!r}.")
    if mine not in names:
        raise ConfigError(f"{my_field} is {mine!r}, which is not among {field}: {names}.")
    found = Found(field, addresses(names, field, environ), names.index(mine))
    peers.check(environ, found)
    return found
