"""The samples as the tables and chart of docs/performance.md."""

import matplotlib.pyplot as plt
import numpy as np

TERM = "SIGTERM to step"


def figure(samples, unit="", scale=1, digits=2):
    """The median, and the range."""
    low, middle, high = (f"{v * scale:.{digits}f}" for v in np.percentile(samples, [0, 50, 100]))
    return f"{middle}{unit}" + (f" ({low} to {high})" if low != high else "")


def interval(samples, unit):
    """The median, and its 95% confidence interval by the bootstrap."""
    drawn = np.random.default_rng(0).choice(samples, (10_000, len(samples)))
    low, high = np.percentile(np.median(drawn, axis=1), [2.5, 97.5])
    return f"{np.median(samples):.3f}{unit} (95%: {low:.3f} to {high:.3f})"


def ratios(samples, side, base):
    return np.divide(samples[side], samples[base])


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def comparison(results):
    warm, cold, theirs = (results["recovery"][side] for side in ("warm", "cold", "tensorflow"))
    own_exit = results["recovery"]["tensorflow, own exit"]
    for title, *pair, name in [
        ("SIGTERM to the next trained step, under `resilient run`", own_exit, warm, TERM),
        ("The same, with TensorFlow leaving by `os._exit`", theirs, warm, TERM),
        ("The same from a cold start, with both leaving by `os._exit`", theirs, cold, TERM),
        ("SIGKILL to the next trained step", theirs, warm, "SIGKILL to step"),
        ("Training lost to a SIGKILL", theirs, warm, "SIGKILL lost"),
    ]:
        yield title, *(figure(side[name], " s") for side in pair)
    shares = (figure(side["useful"], "%", 100, 0) for side in (theirs, warm))
    yield "Useful share of wall time, a fault every 15 s", *shares
    for title, name in [
        ("SIGTERM to the last step, with 15 s of grace and 1 GiB of state", "trained"),
        ("The same, to the exit", "gone"),
    ]:
        yield title, "not measured", figure(results["grace"][name], " s", 1, 1)
    sides = "tensorflow", "ours"
    for state, samples in results["saves"].items():
        title = f"SIGTERM to a durable checkpoint, {state}; raw {figure(samples['raw'], ' s')}"
        yield title, *(figure(ratios(samples, side, "raw"), " x raw") for side in sides)
    samples = next(iter(results["saves"].values()))
    yield "Bytes written", *(figure(samples[f"{side} bytes"], " x state") for side in sides)
    for title, group in [("Stall for a background save", "stalls"), ("Restore", "restores")]:
        for state, samples in results[group].items():
            yield f"{title}, {state}", *(figure(samples[side], " s", 1, 3) for side in sides)
    for state, samples in results["memory"].items():
        yield f"Extra peak memory, {state}", *(figure(samples[side], " x state") for side in sides)
    for name, samples in results["steps"].items():
        adapter = "`Loop`" if name.startswith("loop") else "Keras"
        title = f"Step time, {adapter}, {np.median(samples['bare']) * 1000:.1f} ms steps"
        yield title, "not measured", interval(ratios(samples, "ours", "bare"), " x bare")


def bucket(results):
    for state, samples in results["saves"].items():
        title = f"SIGTERM to a durable checkpoint, {state}; raw {figure(samples['raw'], ' s')}"
        yield title, figure(ratios(samples, "ours", "raw"), " x raw")
    yield "The same for 1 MiB, with 100 ms added to each request", figure(results["slow"], " s")
    for state, samples in results["restores"].items():
        yield f"Restore, {state}", figure(samples["ours"], " s")
    yield "Extra peak memory, 512 MiB in 32 arrays", figure(results["memory"], " x state")


def pool(results):
    warm = np.median(results["warm restart"])

    def pause(name):
        return f"{figure(results[name], ' s')}, {np.median(results[name]) / warm:.2f} x warm"

    pauses = [
        ["Warm restart on one host", figure(results["warm restart"], " s"), ""],
        ["A follower is killed", pause("follower killed"), "2 x warm"],
        ["The leader's host is killed", pause("leader killed"), "2 x warm"],
        ["A follower vanishes", pause("follower vanished"), "12 s"],
        ["The leader's host vanishes", pause("leader vanished"), "12 s"],
        ["A host joins", pause("join"), "1.5 x warm"],
    ]
    shares = [
        [title, *(figure(results[f"{side} {name}"], "%", 100, 0) for side in ("pool", "fixed"))]
        for title, name in [
            ("Share of wall time in kept steps", "kept"),
            ("Steps gained, as a share of an undisturbed run's", "gained"),
        ]
    ]
    return "\n".join(
        [
            table(["Event", "Time to the next step", "Target"], pauses),
            table(["A host is lost every 60 s", "Pool", "Fixed group"], shares),
        ]
    )


def markdown(results):
    requests = [[state, *map(str, n)] for state, n in results["bucket"]["requests"].items()]
    ways = [[name, *(figure(w, " s") for w in s.values())] for name, s in results["ways"].items()]
    tenfold = [
        [
            state,
            figure(s["save"], " s"),
            figure(s["restore"], " s"),
            figure(s["rise"], " MiB", 1, 0),
        ]
        for state, s in results["tenfold"].items()
    ]
    resumes = [
        [name, figure(s["seconds"], " ms", 1000, 0), figure(s["peak MiB"], " MiB", 1, 0)]
        for name, s in results["resumes"].items()
    ]
    rounds = [[n, figure(s["seconds"], " ms", 1000, 1)] for n, s in results["agreement"].items()]
    simulated = [[n, *(f"{v:,}" for v in s.values())] for n, s in results["simulation"].items()]
    return "\n".join(
        [
            table(["Measure", "TensorFlow", "resilient"], comparison(results)),
            pool(results["pool"]),
            table(["On MinIO", "resilient"], bucket(results["bucket"])),
            table(["State", "Requests to start and save", "To start and restore"], requests),
            table(["State", "Orbax's `save`", "TensorStore's OCDBT driver", "Our index"], ways),
            table(["State", "Save", "Restore", "Extra peak memory"], tenfold),
            table(["Run", "Resume to the first batch", "Peak memory"], resumes),
            table(["Real workers", "A round of agreement"], rounds),
            table(["Simulated workers", "Messages", "Rounds", "Manifest bytes"], simulated),
        ]
    )


def chart(results, path):
    names = {
        "tensorflow, own exit": "TensorFlow's handler",
        "tensorflow": "TensorFlow's, with os._exit",
        "cold": "resilient, cold, with os._exit",
        "warm": "resilient run",
    }
    _, axes = plt.subplots(figsize=(7, 2.2), layout="constrained")
    for side, label in names.items():
        low, middle, high = np.percentile(results["recovery"][side][TERM], [0, 50, 100])
        colour = "#999999" if "tensorflow" in side else "#2b7bba"
        bars = axes.barh(label, middle, xerr=[[middle - low], [high - middle]], color=colour)
        axes.bar_label(bars, [f"{middle:.1f} s"], padding=4)
    axes.set_xlabel("Seconds from SIGTERM to the next trained step (median and range)")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    plt.savefig(path, dpi=110)
