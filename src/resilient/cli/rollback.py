"""usage: resilient rollback --to STEP DIR

Makes an older checkpoint the newest. Later ones are set aside, and nothing is deleted.
"""

from absl import flags

from resilient.cli.steps import parse_step
from resilient.store import run


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("to", None, 'The step to go on from, or "best".', flag_values=values)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    if len(arguments) != 1 or values.to is None:
        raise flags.Error("Name the step with --to, and one run directory.")
    step, directory = parse_step(values.to), run.resolve(arguments[0])
    from resilient.store.rollback import roll_back  # NumPy is slow to import.

    newest, later, finite = roll_back(directory, step)
    print(f"Step {newest.step} is the newest checkpoint of {directory}. A start goes on from it.")
    if later:
        print(f"Set aside, and yours to remove: {', '.join(each.name for each in later)}")
    if not finite:
        print("ITS WEIGHTS ARE NOT FINITE. `resilient status` shows which checkpoints' are.")
    return 0
