from pathlib import Path

import pytest
import tomllib


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The entry points that installing the package would write."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    info = tmp_path_factory.mktemp("site") / "hyperfuse-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: hyperfuse\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n{name} = {target}\n"
            for group, entries in project["entry-points"].items()
            for name, target in entries.items()
        )
    )
    return info.parent
