"""The command line: `stook info`, `stook check` and `stook bench`."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

import stook
from stook.bench import files, plot, report
from stook.bench.datasets import printable
from stook.bench.harness import WrongResultError
from stook.bench.peers import Peers
from stook.bench.runner import SUITES, run_suite
from stook.bench.suite import Settings
from stook.check.report import watch, write_json
from stook.check.runner import all_cases
from stook.runtime import disk_cache, memory_pool
from stook.runtime.cpu.targets import host_target
from stook.runtime.gpu import registry
from stook.runtime.gpu.driver import DeviceError

_PIPED_WIDTH = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    try:
        return options.run(console, options) or 0
    except (ValueError, OSError, MemoryError, DeviceError, WrongResultError) as error:
        print(f"stook: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stook", description=stook.__doc__)
    parser.add_argument("--version", action="version", version=f"stook {stook.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info = commands.add_parser("info", help="show the processor, devices and settings")
    info.set_defaults(run=_info)
    check = commands.add_parser("check", help="test every operation on a device, against NumPy")
    check.set_defaults(run=_check)
    bench = commands.add_parser("bench", help="time stook beside the installed peers")
    bench.set_defaults(run=_bench)
    for command, searched in ((check, "name"), (bench, "name or group")):
        devices = "cpu (default), opencl, cuda, cuda:1, ..."
        only = f"just the cases whose {searched} has TEXT; may be repeated"
        command.add_argument("--device", default="cpu", metavar="NAME", help=devices)
        command.add_argument("--only", action="append", default=[], metavar="TEXT", help=only)
    check.add_argument("--json", type=Path, metavar="FILE", help="write each case's outcome")
    add = bench.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--quick", action="store_true", help="a few cases of each kind")
    add("--large", action="store_true", help="add the cases with arrays of 2 to 4 GB")
    matrix = "add cases indexed by a Matrix Market file (.mtx) or an edge list; may be repeated"
    add("--matrix", action="append", default=[], type=Path, metavar="FILE", help=matrix)
    add("--dataset", type=Path, metavar="FILE", help="train on a TU data set's NAME_A.txt")
    add("--json", type=Path, metavar="FILE", help="write every time measured")
    add("--plot", type=Path, metavar="FILE", help="draw the ratios (.png, .svg, .pdf)")
    return parser


def _machine() -> dict[str, str]:
    target = host_target()
    return {
        "stook": stook.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "processor": f"{target.cpu}, {target.isa}, {8 * target.vector_bytes}-bit vectors",
        "threads": str(stook.get_num_threads()),
    }


def _info(console: Console, options: argparse.Namespace) -> None:
    facts = _machine() | {
        "memory pool": f"up to {memory_pool.limit() / 2**20:,.0f} MiB",
        "disk cache": disk_cache.describe(),
    }
    facts |= {each.name: each.driver.properties.description for each in registry.all_devices()}
    _show(console, facts | _versions())


def _versions(*more: str) -> dict[str, str]:
    versions = {}
    for package in ("numpy", "llvmlite", "torch", *more):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions


def _show(console: Console, facts: dict[str, str]) -> None:
    for name, value in facts.items():
        console.print(f"{name:<12} {value}", soft_wrap=True)


def _check_writable(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}")


def _no_case(texts: Sequence[str]) -> ValueError:
    return ValueError(f"no case has {' or '.join(map(repr, texts))} in its name")


def _check(console: Console, options: argparse.Namespace) -> int:
    _check_writable(options.json)
    cases = [c for c in all_cases() if any(text in c.name for text in options.only or [""])]
    if not cases:
        raise _no_case(options.only)
    device = registry.open_device("check", options.device)
    if device is None:
        name, facts = "cpu", _machine() | {"device": "cpu"} | _versions()
    else:
        name, about = device.name, device.driver.properties
        facts = _machine() | {"device": f"{name}: {about.description}", "driver": about.identity}
        facts |= _versions("cuda-bindings" if name.startswith("cuda") else "pyopencl")
    _show(console, facts)
    outcomes = watch(console, cases, name)
    if options.json:
        write_json(options.json, facts, outcomes)
    return int(any(outcome.is_wrong for outcome in outcomes))


def _bench(console: Console, options: argparse.Namespace) -> None:
    for name in options.suites:
        if name not in SUITES:
            raise ValueError(f"there is no suite {name!r}; there are {', '.join(SUITES)}")
    _check_writable(options.json, options.plot)
    if options.plot:
        plot.check_plottable(options.plot)
    graphs = [files.read_graph(path) for path in options.matrix]
    dataset = options.dataset and files.read_graph_set(options.dataset)

    peers = Peers(stook.get_num_threads(), options.device)
    settings = Settings(peers, options.quick, options.large, graphs, dataset)
    machine = _machine()
    console.print(f"{machine['processor']}, up to {peers.threads} threads for every contender")
    if not peers.keeps_memory:
        console.print("the allocator could not be told to keep its memory, which slows the peers")
    if (device := registry.open_device("bench", options.device)) is not None:
        machine["device"] = f"{device.name}: {device.driver.properties.description}"
        rivals = "PyTorch there" if peers.on_cuda else "the host's libraries"
        console.print(f"stook on {machine['device']}, against {rivals}")
    console.print("ratio = the fastest peer's time / stook's; means are geometric\n")
    reports = []
    for name in dict.fromkeys(options.suites or SUITES):
        result = run_suite(name, settings, options.only)
        if result.groups or result.figures:
            reports.append(result)
            report.print_report(console, result)
    if not reports:
        if options.only:
            raise _no_case(options.only)
        lacking = "".join(f", without {name}" for name in dict.fromkeys(peers.missing))
        raise ValueError(f"{', '.join(options.suites)} has no case on {options.device}{lacking}")
    console.print("with " + ", ".join(f"{name} {v}" for name, v in peers.versions.items()))
    if peers.missing:
        console.print(f"not installed, so not compared: {', '.join(dict.fromkeys(peers.missing))}")
    if options.json:
        about = machine | {
            "peers": peers.versions,
            "missing": peers.missing,
            "keeps_memory": peers.keeps_memory,
        }
        report.write_json(options.json, about, reports)
    if options.plot:
        plot.write_plot(options.plot, report.as_suites(reports))
