"""A benchmark's results, as a table, JSON or a chart."""

import argparse
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from graph_proposer.cli.output_files import write_chart
from graph_proposer.cli.timing import Timing


@dataclass
class Case:
    name: str
    # The baseline comes first.
    contenders: dict[str, Timing]
    floor_ms: float | None  # None for a prompt, which arithmetic bounds and not memory
    dispatcher_us: float | None = None

    def speedup(self, contender: str) -> float:
        return next(iter(self.contenders.values())).median / self.contenders[contender].median


@dataclass
class Report:
    setup: dict[str, Any]
    start_up_s: dict[str, float] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)

    @staticmethod
    def describing(args: argparse.Namespace) -> "Report":
        device = torch.get_device_module()
        cpu = f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')} ({torch.backends.cpu.get_cpu_capability()})"
        setup = {
            "head": args.head or f"{args.shape} (random, stored in {args.stored})",
            "device": device.get_device_name() if torch.accelerator.is_available() else cpu,
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            **{name: getattr(args, name) for name in ("dtype", "k", "quantization", "window", "rounds")},
        }
        return Report({name: value for name, value in setup.items() if value is not None})

    def table(self) -> str:
        rows = [("case", "contender", "median ms", "quartiles", "speed-up", "floor ms", "x floor")]
        for case in self.cases:
            for name, (median, lower, upper) in case.contenders.items():
                floor = (f"{case.floor_ms:.2f}", f"{median / case.floor_ms:.2f}") if case.floor_ms else ("", "")
                spread, speedup = f"{lower:.2f}-{upper:.2f}", f"{case.speedup(name):.2f}x"
                rows.append((case.name, name, f"{median:.2f}", spread, speedup, *floor))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            [
                ", ".join(f"{name}: {value}" for name, value in self.setup.items()),
                *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
                *(f"dispatcher, {case.name}: {case.dispatcher_us:.0f} us" for case in self.cases if case.dispatcher_us),
                *(f"start-up, {name}: {seconds:.1f} s" for name, seconds in self.start_up_s.items()),
            ]
        )

    def json(self) -> str:
        report = asdict(self)
        for entry, case in zip(report["cases"], self.cases, strict=True):
            entry["contenders"] = {
                name: {f"{key}_ms": value for key, value in timing._asdict().items()} | {"speedup": case.speedup(name)}
                for name, timing in case.contenders.items()
            }
        return json.dumps(report, indent=2) + "\n"

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        bars = sum(len(case.contenders) + 1.5 for case in self.cases)
        figure = Figure(figsize=(8, 0.7 + 0.36 * bars), layout="constrained")
        title = f"{self.setup['head']}, {self.setup['dtype']}, k={self.setup['k']}, {self.setup['device']}"
        figure.suptitle(title, parse_math=False, fontsize=10)
        for axes, case in zip(figure.subplots(len(self.cases), squeeze=False)[:, 0], self.cases, strict=True):
            timings = case.contenders
            colours = ["#9aa0a6"] + ["#1a73e8"] * (len(timings) - 1)
            drawn = axes.barh(list(timings), [timing.median for timing in timings.values()], color=colours)
            labels = [f"{timing.median:.1f} ms ({case.speedup(name):.1f}x)" for name, timing in timings.items()]
            axes.bar_label(drawn, labels, padding=4)
            if case.floor_ms:
                axes.axvline(case.floor_ms, color="black", linestyle=":", label="memory floor")
                axes.legend(loc="lower right", frameon=False, fontsize=8)
            axes.set_title(case.name, loc="left", fontsize=10)
            axes.invert_yaxis()
            axes.margins(x=0.25)
            axes.set_xticks([])
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        write_chart(path, figure)
