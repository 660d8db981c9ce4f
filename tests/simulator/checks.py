"""What must hold in every run. It looks at the storage and the processes, never into a `Worker`."""

import json
import struct

from resilient.protocol import limits
from simulator.process import own_value

# Faults that take a worker's own values out of a rescue's reach.
_SILENCING = {"notice", "crash", "freeze", "pause", "straggle", "cut", "delay", "outage", "full"}


class Violation(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


class Checks:
    def __init__(self, world):
        self._world, self._scenario = world, world.scenario
        self._usable = {}  # by folder: the step, and the files that it needs
        self._commits = 0
        self._committed_steps = set()
        self._step_ended = {0: 0.0}
        self.latest_end = 0.0
        self.allow_time()

    @property
    def _kinds(self):
        return [fault.kind for fault, _ in self._world.fired]

    @property
    def _newest(self):
        return max((step for step, _ in self._usable.values()), default=0)

    def allow_time(self, seconds=0.0):
        """A whole undisturbed run, and the limits that one failure can use up."""
        s = self._scenario
        slowness = 40 * seconds / 20 if "delay" in self._kinds else 0  # messages in a step
        run = s.steps * (s.step_seconds + s.gentle_seconds + slowness + 1) + s.export_seconds
        failure = (s.settings.stall_timeout or 0) + limits.HEALTH + limits.WALKOUT + 35
        self.latest_end = max(self.latest_end, self._world.now) + run + failure + seconds

    def stepped(self, process):
        self._step_ended[process.step] = self._world.now

    def created(self, name):
        folder, _, file = name.partition("/")
        objects = self._world.objects
        if file == "manifest.json" and f"{folder}/pruned.json" not in objects:
            manifest = json.loads(objects[name])
            files = {f"{folder}/{each}" for each in manifest["files"]}
            if files <= objects.keys():  # Otherwise a restore passes over it.
                self._is_one_true_boundary(folder, manifest)
                self._usable[folder] = manifest["step"], files | {name}
        elif file in ("pruned.json", "damaged.json"):
            self._lose(folder)

    def deleted(self, name):
        folder = name.partition("/")[0]
        if folder in self._usable and name in self._usable[folder][1]:
            self._lose(folder)

    def _lose(self, folder):
        # A new attempt may void a first save whose manifest lands just then. Nothing relies on it.
        if self._usable.pop(folder, None) and (self._commits > 1 or len(self._world.groups) == 1):
            require(self._usable, "no usable checkpoint remains")

    def _is_one_true_boundary(self, folder, manifest):
        self._commits += 1
        step, values = manifest["step"], {}
        for entry in manifest["arrays"]:
            [(file, offset, size)] = entry["pieces"]
            content = self._world.objects[f"{folder}/{file}"]
            values[entry["name"], entry["worker"]] = struct.unpack_from(
                f"{size // 8}q", content, offset
            )
        self._committed_steps.add(step)
        stand_ins = {(each["name"], each["worker"]) for each in manifest["approximate"]}
        for rank in range(manifest["workers"]):
            for name, right in [("halves", (step, step)), ("own", (own_value(rank, step),))]:
                value = values.get((name, rank)) or values[name, None]
                excused = name == "own" and (name, rank) in stand_ins
                require(value == right or excused, f"{folder} is torn: {name} of {rank} is {value}")
        if stand_ins:
            require(_SILENCING.intersection(self._kinds), f"{folder} is inexact with nobody lost")

    def restored(self, process):
        if "straggle" not in self._kinds and set(self._kinds) <= {"notice", "crash", "hang", "bug"}:
            require(process.step == self._newest, "an attempt starts from an older checkpoint")

    def at_end(self):
        world, scenario, kinds = self._world, self._scenario, self._kinds
        for process in (each for group in world.groups for each in group.processes):
            require(not process.alive or process.frozen == "for good", f"{process} never ends")
            if process.reason == "finished" and process.group is world.groups[-1]:
                require(self._newest == scenario.steps, f"{process} finished with steps unsaved")
            if process.code == 1:
                require({"bug", "full"} & set(kinds) or len(world.groups) > 1, f"{process} failed")
        first = world.groups[0].processes
        codes = {process.code for process in first}
        if not kinds:
            require(codes == {0}, f"an undisturbed run ended with {codes}")
        if set(kinds) <= {"notice"}:
            missed = (
                set(filter(scenario.is_labelled, range(1, self._newest))) - self._committed_steps
            )
            require(not missed, f"labelled steps {missed} were never saved")
        if len(world.groups) > 1:
            return
        if kinds and set(kinds) == {"notice"}:
            self._notice_lost_nothing(first, codes)
        elif kinds in (["crash"], ["freeze"], ["hang"]) and scenario.settings.rescue:
            self._little_is_lost()
        elif kinds == ["bug"] and scenario.catches != "for":
            require(codes in ({0}, {1}), f"workers disagree on what a bug means: {codes}")

    def _notice_lost_nothing(self, processes, codes):
        scenario = self._scenario
        if min(fault.seconds for fault, _ in self._world.fired) >= scenario.enough_grace:
            begun = max(process.steps_begun for process in processes)
            require(self._newest == begun, f"a notice lost steps {self._newest} to {begun}")
            require(codes in ({0}, {143}) or scenario.export_seconds, f"a notice ended in {codes}")

    def _little_is_lost(self):
        scenario, [(fault, struck)] = self._scenario, self._world.fired
        if not self._newest or (scenario.workers == 1 and fault.kind != "hang"):
            return
        # A refresh may wait for a save, for its turn in the budget, and for two steps.
        held_for = scenario.gentle_seconds + 600 * scenario.latency + 2 * scenario.step_seconds + 1
        lost = [step for step, time in self._step_ended.items() if time < struck - held_for]
        require(max(lost, default=0) <= self._newest, f"step {self._newest} is old for a rescue")
