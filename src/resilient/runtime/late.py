"""Variables that a script only makes in its first steps, such as an optimizer's.

On a resume they don't exist yet. Keras 3 objects are built as they were built before. A variable
of a `tf.Module` gets its value at the moment that it is attached to the module.
"""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from resilient.errors import ConfigError
from resilient.runtime import private
from resilient.runtime.walk import Contents, Kind, attribute_key, tensorflow_variable, walk


def describe(found: Contents, initial: Contents) -> dict[str, Any]:
    """What `build` needs, and which variables may be absent at a resume."""
    late = {name: v for name, v in found.variables.items() if name not in initial.variables}
    names = {id(variable.value): name for name, variable in found.variables.items()}
    optimizers = {
        name: [
            names[id(tensorflow_variable(v))]
            for v in private.keras_attribute(optimizer, "_trainable_variables")
        ]
        for name, optimizer in found.optimizers.items()
        if optimizer.built
    }
    for name, variable in late.items():
        if variable.owner is Kind.OPTIMIZER and "/trainable_variables/" in name:
            raise ConfigError(
                f"{name} is updated by an optimizer in state, but is not in state itself, so a "
                "resume would lose it. Add its model to state."
            )
        if variable.owner in (None, Kind.KERAS_OTHER, Kind.PLAIN):
            raise ConfigError(
                f"{name} was made after the loop began, in a place where a resume could not set "
                "it. Make it before the loop, or keep it in an attribute of a tf.Module."
            )
    layers = {}
    if any(variable.owner is Kind.LAYER for variable in late.values()):
        configs = {n: layer.get_build_config() for n, layer in found.layers.items() if layer.built}
        layers = json.loads(json.dumps(configs, default=list))
    attached = [name for name, variable in late.items() if variable.owner is Kind.TRACKABLE]
    return {"layers": layers, "optimizers": optimizers, "attached": attached}


def build(find: Callable[[], Contents], description: dict[str, Any]) -> None:
    """Builds the Keras 3 layers and optimizers that were built when `description` was made."""
    done = set()
    # Building a layer can make more layers.
    while todo := [
        (name, layer)
        for name, layer in find().layers.items()
        if not layer.built and description["layers"].get(name) and name not in done
    ]:
        for name, layer in todo:
            done.add(name)
            if not layer.built:
                layer.build_from_config(description["layers"][name])
    found = find()
    for name, optimizer in found.optimizers.items():
        trained = description["optimizers"].get(name)
        if not optimizer.built and trained and set(trained) <= set(found.variables):
            optimizer.build([found.variables[each].outer for each in trained])
            optimizer.built = True
        elif not optimizer.built and set(trained or ()) & set(description.get("attached", ())):
            raise ConfigError(
                f"{name} can't be restored, as the variables that it trains don't exist yet. Call "
                "their tf.Module once before the loop, and start again."
            )


def describe_models(entries: Mapping[str, Any], found: Contents) -> dict[str, Any]:
    """How the Keras 3 models in the state were built, for a reader that has new ones."""
    configs = {}
    for name in entries.keys() & found.layers.keys():
        with contextlib.suppress(TypeError, ValueError):  # A model's own config may be anything.
            if found.layers[name].built:
                configs[name] = json.loads(
                    json.dumps(found.layers[name].get_build_config(), default=list)
                )
    return dict(sorted(configs.items()))


def build_models(entries: Mapping[str, Any], configs: dict[str, Any]) -> None:
    build(lambda: walk(entries), {"layers": configs, "optimizers": {}})


class Attachments:
    """Reports each variable that is attached to a module, while there are values to hand out."""

    def __init__(self, found: Contents, attached: Callable[[Contents], None]) -> None:
        self._attached = attached
        self._watches: dict[int, private.AttachmentWatch] = {}
        self._watch(found)

    def _watch(self, found: Contents) -> None:
        for name, parent in found.trackables.items():
            if id(parent) not in self._watches:
                self._watches[id(parent)] = private.AttachmentWatch(
                    parent, self._under(name, parent)
                )

    def _under(self, path: str, parent: Any) -> Callable[[str, Any], None]:
        def attached(key: str, child: Any) -> None:
            key = attribute_key(key) if private.has_attributes(parent) else key
            found = walk({f"{path}/{key}": child}, strict=False)
            self._attached(found)
            self._watch(found)

        return attached

    def close(self) -> None:
        while self._watches:
            self._watches.popitem()[1].remove()
