"""Measurements as text, as Markdown tables and as a chart."""

from harness import WORKLOADS


def speed_up(name, rows, backend, key="step"):
    """jitcore's speed over that of the workload's peer, if both ran."""
    ours, theirs = (
        rows.get(x, {}).get(key) for x in ("jitcore", WORKLOADS[name].peer[backend == "cuda"])
    )
    return theirs / ours if ours and theirs else None


def _describe(row):
    if "error" in row:
        return f"fails ({row['error']})"
    device = f", device {row['device'] * 1e3:.4g}" if "device" in row else ""
    wrong = f", WRONG ({row['wrong']})" if "wrong" in row else ""
    rest = f"first {row['first'] * 1e3:.0f}, {row['memory'] >> 20} MiB"
    return f"{row['step'] * 1e3:.4g} ms{device}, {rest}{wrong}"


def line(name, rows, backend):
    cells = [f"{library} {_describe(row)}" for library, row in rows.items()]
    if ratio := speed_up(name, rows, backend):
        cells.append(f"{ratio:.2f}x, target {WORKLOADS[name].target[backend == 'cuda']}")
    return f"{name:22} " + " | ".join(cells)


def _milliseconds(row, key="step"):
    if key not in row:
        return "refused" if "error" in row else ""
    return f"{float(f'{row[key] * 1e3:.3g}'):g}" + " (wrong)" * ("wrong" in row)


def table(results, group, backend):
    """The workloads of a group, as Markdown."""
    if group == "shapes":
        return grid(results, backend)
    gpu = backend == "cuda"
    columns = {
        "Workload": lambda name, ours, theirs: name,
        "jitcore": lambda name, ours, theirs: _milliseconds(ours),
        "Peer": lambda name, ours, theirs: _milliseconds(theirs),
        "Speed-up": lambda name, ours, theirs: _ratio(name, results[name], backend),
        "On the device": lambda name, *rows: " / ".join(_milliseconds(x, "device") for x in rows),
        "First call": lambda name, *rows: " / ".join(
            f"{x['first'] * 1e3:.0f}" for x in rows if "first" in x
        ),
        "MiB": lambda name, *rows: " / ".join(
            str(x["memory"] >> 20) for x in rows if "memory" in x
        ),
    }
    if not gpu:
        del columns["On the device"]
    if group != "main":  # Workloads that share a process have no peak of their own.
        del columns["MiB"]
    lines = [list(columns), ["---"] * len(columns)]
    for name, rows in results.items():
        if WORKLOADS[name].group == group:
            pair = rows["jitcore"], rows.get(WORKLOADS[name].peer[gpu], {})
            lines.append([cell(name, *pair).strip(" /") for cell in columns.values()])
    return _markdown(lines)


def grid(results, backend):
    """The shapes group as Markdown: speed-ups by wall time and, on a GPU, by device time."""
    cells = {}
    for name, rows in results.items():
        if WORKLOADS[name].group == "shapes":
            _, width, case = name.split("_", 2)
            device = speed_up(name, rows, backend, "device")
            text = _ratio(name, rows, backend) + (f" / {device:.2f}" if device else "")
            cells.setdefault(case, {})[int(width)] = text
    widths = sorted({width for row in cells.values() for width in row})
    lines = [["Width", *map(str, widths)], ["---"] * (1 + len(widths))]
    lines += [[case, *(row.get(width, "") for width in widths)] for case, row in cells.items()]
    return _markdown(lines)


def _markdown(lines):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _ratio(name, rows, backend):
    ratio = speed_up(name, rows, backend)
    return "" if ratio is None else f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.2f}"


def chart(results_by_backend, path):
    """Bars of the main group's speed-ups."""
    from matplotlib import pyplot

    names = [name for name, workload in WORKLOADS.items() if workload.group == "main"][::-1]
    figure, panels = pyplot.subplots(
        1, len(results_by_backend), figsize=(9, 5), sharey=True, squeeze=False
    )
    for panel, (backend, results) in zip(panels[0], results_by_backend.items()):
        ratios = [speed_up(name, results.get(name, {}), backend) or 1 for name in names]
        colours = ["#2a7ab0" if ratio >= 1 else "#d0662f" for ratio in ratios]
        panel.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
        panel.axvline(1, color="grey", linewidth=0.8)
        panel.set(
            xscale="log", title="GPU" if backend == "cuda" else "CPU", xlabel="speed-up over Dr.Jit"
        )
        panel.xaxis.set_major_formatter("{x:g}")
    figure.tight_layout()
    figure.savefig(path, dpi=90)
