"""How `run` and `drill` are told what to start: a script's path, or `-m` and a module's name."""

from absl import flags

from resilient.launch.script import MODULE_FLAG


def define(values: flags.FlagValues, command: str) -> None:
    """`command` is the name of the module in whose help the flag appears."""
    # A flag with a value would not end our options, and we would take the module's for our own.
    text = "Run a module, as python -m does, in place of a script."
    flags.DEFINE_bool("m", False, text, flag_values=values, module_name=command)


def python_arguments(values: flags.FlagValues, positional: list[str]) -> list[str]:
    """What would follow `python` on a command line."""
    if not positional:
        raise flags.Error("Name the module after -m." if values.m else "Name the script to run.")
    if not values.m and positional[0] == MODULE_FLAG:
        raise flags.Error("Put -m before the --.")
    return [MODULE_FLAG, *positional] if values.m else positional
