"""The built wheel runs away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.conftest import NO_STATE, SMALL

ROOT = Path(__file__).resolve().parents[1]


def test_the_wheel_holds_every_file_and_runs_from_any_folder(model, tmp_path):
    sources, site = tmp_path / "sources", tmp_path / "site"
    for folder in ("quantize", "calibrators", "conf", "recipes"):
        shutil.copytree(ROOT / folder, sources / folder, ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to(sources).as_posix() for path in sources.rglob("*") if path.is_file()}
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, sources)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=sources, check=True)
    with zipfile.ZipFile(next(sources.glob("dist/*.whl"))) as wheel:
        packaged = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    assert packaged == {f"quantize/{file}" if file.startswith(("conf/", "recipes/")) else file for file in files}

    shutil.rmtree(sources)
    arguments = ["recipe=nvfp4_moe", f"model={model('granitemoe')}", *SMALL, *NO_STATE]
    script = f"import quantize.cli as c; assert c.__file__.startswith({str(site)!r}); exit(c.main({arguments!r}))"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert len(list(tmp_path.glob("outputs/*/checkpoint/manifest.json"))) == 1
