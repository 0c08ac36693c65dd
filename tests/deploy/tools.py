"""What these tests take from outside, kept in the user's cache.

`python -m tests.deploy.tools` fetches what is missing.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import filelock
import yaml

from queue_service.local import conda
from queue_service.local.folder import cache_folder

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"

# The Go module that holds each kind's definition, and its place there.
_KUBERAY = "github.com/ray-project/kuberay/ray-operator@v1.8.0"
_OPERATOR = "github.com/prometheus-operator/prometheus-operator@v0.91.0"
_MONITORING = "example/prometheus-operator-crd/monitoring.coreos.com"
DEFINITIONS = {
    "RayCluster": (_KUBERAY, "config/crd/bases/ray.io_rayclusters.yaml"),
    "PodMonitor": (_OPERATOR, f"{_MONITORING}_podmonitors.yaml"),
    "PrometheusRule": (_OPERATOR, f"{_MONITORING}_prometheusrules.yaml"),
}


def kustomize():
    return shutil.which("kustomize") or from_conda("kustomize") / "kustomize"


def promtool():
    return shutil.which("promtool") or _cached("promtool", _unpack_promtool)


def definition(kind):
    module, path = DEFINITIONS[kind]
    name = f"{kind}-{module.partition('@')[2]}.json"
    return json.loads(_cached(name, lambda work: _extract(module, path, work)).read_text())


def from_conda(spec):
    return Path(_run(sys.executable, "-m", conda.__name__, spec).strip())


def _cached(name, make):
    kept = cache_folder() / "deploy" / name
    kept.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{kept}.lock"):
        if not kept.exists():
            with tempfile.TemporaryDirectory(dir=kept.parent) as work:
                make(Path(work)).rename(kept)
    return kept


def _unpack_promtool(work):
    """conda-forge's Prometheus lacks it. With package lists of its own, apt needs no root."""
    if not shutil.which("apt-get"):
        raise RuntimeError("Put Prometheus's `promtool` on PATH.")
    (work / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}"]
    _run(*apt, "update")
    # Later releases give it a package of its own.
    for package in ("prometheus", "promtool"):
        _run(*apt, "download", package, cwd=work)
        _run("dpkg-deb", "--extract", next(work.glob(f"{package}_*.deb")), work)
        if (found := work / "usr/bin/promtool").exists():
            return found
    raise RuntimeError("No package has `promtool`. Put it on PATH.")


def _extract(module, path, work):
    go = shutil.which("go") or from_conda("go-nocgo") / "go"
    environment = os.environ | {"GOMODCACHE": str(work), "GOFLAGS": "-modcacherw"}
    fetched = json.loads(_run(go, "mod", "download", "-json", module, cwd=work, env=environment))
    with zipfile.ZipFile(fetched["Zip"]) as archive:
        # The operator's enums have a bare `=`, to which YAML 1.1 gives a meaning.
        text = archive.read(f"{module}/{path}").replace(b"- =\n", b"- '='\n")
    (work / "found").write_text(json.dumps(yaml.load(text, yaml.CSafeLoader)))
    return work / "found"


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


if __name__ == "__main__":
    kustomize()
    promtool()
    for kind in DEFINITIONS:
        definition(kind)
