"""An Indexed Job. A pod is told only its index, so its peers come from a host list."""

from resilient.cluster.found import Environ
from resilient.errors import ConfigError


def read(environ: Environ) -> None:
    """Reached only when no host list was given."""
    if "JOB_COMPLETION_INDEX" in environ:
        raise ConfigError(
            "JOB_COMPLETION_INDEX is set, so this is a pod of an Indexed Job, but its peers are "
            "not listed. Set RESILIENT_HOSTS in the manifest: for 2 pods of the Job mnist with the "
            "headless Service mnist, to mnist-[0-1].mnist. If the pods are separate runs, unset "
            "JOB_COMPLETION_INDEX in their command."
        )
