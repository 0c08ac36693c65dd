"""What these tests take from outside, kept in the user's cache.

`python -m tests.support.deploy_tools` fetches what is missing.
"""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import yaml

from benchmarks.debian import cached, output, unpack
from queue_service.tools.local import conda
from tests.support import ROOT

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
    return shutil.which("promtool") or cached("promtool", _unpack_promtool)


def definition(kind):
    module, path = DEFINITIONS[kind]
    name = f"{kind}-{module.partition('@')[2]}.json"
    return json.loads(cached(name, lambda work: _extract(module, path, work)).read_text())


def from_conda(spec):
    return Path(output(sys.executable, "-m", conda.__name__, spec).strip())


def _unpack_promtool(work):
    """conda-forge's Prometheus lacks it. Later releases of Debian give it a package of its own."""
    return unpack(work, "prometheus", ("promtool",)) / "usr/bin/promtool"


def _extract(module, path, work):
    go = shutil.which("go") or from_conda("go-nocgo") / "go"
    environment = os.environ | {"GOMODCACHE": str(work), "GOFLAGS": "-modcacherw"}
    fetched = json.loads(output(go, "mod", "download", "-json", module, cwd=work, env=environment))
    with zipfile.ZipFile(fetched["Zip"]) as archive:
        # The operator's enums have a bare `=`, to which YAML 1.1 gives a meaning.
        text = archive.read(f"{module}/{path}").replace(b"- =\n", b"- '='\n")
    (work / "found").write_text(json.dumps(yaml.load(text, yaml.CSafeLoader)))
    return work / "found"


if __name__ == "__main__":
    kustomize()
    promtool()
    for kind in DEFINITIONS:
        definition(kind)
