"""Make an environment whose `vllm` is the official one, on the platform and worker of inside/.

python -m tests.real_vllm.no_device VLLM_ENVIRONMENT FOLDER

vLLM's own environment is left as it is, so that it still uses a GPU.
"""

import subprocess
import sys
from pathlib import Path

INSIDE = Path(__file__).with_name("inside")
_PROGRAM = """\
#!{python}
import sys
from vllm.entrypoints.cli.main import main
if __name__ == "__main__":
    sys.exit(main())
"""


def make(official, folder):
    if not list(official.glob("lib/*/site-packages/vllm")):
        sys.exit(f"{official} is not an environment that has vLLM.")
    subprocess.check_call([official / "bin" / "python", "-m", "venv", "--without-pip", folder])
    (ours,) = folder.glob("lib/*/site-packages")
    theirs = official / ours.relative_to(folder)
    (ours / "official.pth").write_text(f"import site; site.addsitedir({str(theirs)!r})\n{INSIDE}\n")
    record = ours / "no_device-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: no_device\nVersion: 0\n")
    entry = "[vllm.platform_plugins]\nno_device = no_device:register\n"
    (record / "entry_points.txt").write_text(entry)
    program = folder / "bin" / "vllm"
    program.write_text(_PROGRAM.format(python=folder / "bin" / "python"))
    program.chmod(0o755)


if __name__ == "__main__":
    make(*(Path(word).absolute() for word in sys.argv[1:]))
