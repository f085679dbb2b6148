"""Records a release in a new folder: `PYTHONPATH=RELEASE/src:tests python -m released.pin tests/released/VERSION`."""

import json
import sys
import tempfile
from pathlib import Path

from released import command_surface, python_surface, tuned_model

import clinfer


def save(path, entries):
    """One entry a line."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def main(folder):
    folder.mkdir()
    save(folder / "python.json", python_surface.describe())
    save(folder / "commands.json", command_surface.describe())
    reports = {}
    for line in command_surface.REPORTS:
        with tempfile.TemporaryDirectory() as scratch:
            reports[line] = command_surface.report_keys(line, Path(scratch))
    save(folder / "reports.json", reports)

    model, feeds = tuned_model.model_and_feeds()
    for family, precision in tuned_model.CONFIGURATIONS:
        options = {"tuning": "rapid", "tuning_file": folder / "tuning.csv", "family": family}
        with clinfer.Session(model, "cpu", precision, **options) as session:
            session.run(feeds)
            device = {name: getattr(session.device, name) for name in ("vendor", "name", "compute_units")}
    save(folder / "device.json", device)
    (folder / "tuning.csv.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
