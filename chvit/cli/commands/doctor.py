import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table


def command(as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False) -> None:
    """Show the versions, the device and each op's backends, and check those that can run against float64."""
    from chvit.cli.doctor import examine

    report = examine()
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _show(report)
    raise typer.Exit(0 if report["ok"] else 1)


def _show(report: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    console.print(", ".join(f"{name} {version}" for name, version in report["versions"].items() if version))
    console.print(f"Device: {report['device']}. Checked in {report['dtype']}, forward and backward, on small inputs.")
    if report["device"] != "CPU":
        tuned = report["tiles_tuned_on"]
        console.print(f"Tiles: {f'tuned on {tuned}' if tuned else 'not tuned'}. Choices are kept in {report['cache']}")
    table = Table("op", "backend", "status", "detail")
    for op, found in report["ops"].items():
        for index, (name, entry) in enumerate(found["backends"].items()):
            status = entry["status"] + (", taken" if name == found["takes"] else "")
            table.add_row(
                "" if index else op, name, status, entry.get("reason") or f"relative error {entry['error']:.1e}"
            )
        if found["takes"] is None:
            table.add_row("", "auto", "failed", found["reason"])
        table.add_section()
    console.print(table)
    console.print("Every backend that can run is right." if report["ok"] else "Something failed: see the table.")
