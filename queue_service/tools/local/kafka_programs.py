"""Find or download Java and Kafka's jars. Only Maven has a package of the broker."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import filelock

from queue_service.tools.local import StackError, conda, say
from queue_service.tools.local.children import Children, Command
from queue_service.tools.local.folder import cache_folder

KAFKA_VERSION = "4.3.2"
OLDEST_JAVA = 17
# Java reads file names in the locale's encoding, and the C locale has only ASCII.
JAVA_ENV = {"LC_ALL": "C.UTF-8"}

COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
POM = f"""\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId><artifactId>broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
      <version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""


async def provide_java(children: Children) -> Path:
    home = os.environ.get("JAVA_HOME")
    for java in (home and shutil.which(f"{home}/bin/java"), shutil.which("java")):
        if java and _major_version(java) >= OLDEST_JAVA:
            return Path(java)
    prefix = await conda.provide(children, "openjdk=25", f"Java {OLDEST_JAVA} or newer")
    return prefix / "lib" / "jvm" / "bin" / "java"


async def provide_kafka_jars(children: Children, java: Path) -> Path:
    jars = cache_folder() / f"kafka-{KAFKA_VERSION}"
    if not jars.exists():
        jars.parent.mkdir(parents=True, exist_ok=True)
        async with filelock.AsyncFileLock(f"{jars}.lock", run_in_executor=False):
            if not jars.exists():
                await _download(children, java, jars)
    return jars


async def _download(children: Children, java: Path, jars: Path) -> None:
    maven = shutil.which("mvn") or await conda.provide(children, "maven", "Maven") / "bin" / "mvn"
    say(f"Downloading Apache Kafka {KAFKA_VERSION} (44 MB) with Maven into {jars}")
    with tempfile.TemporaryDirectory(dir=jars.parent, ignore_cleanup_errors=True) as work:
        project = Path(work)
        (project / "pom.xml").write_text(POM)
        options = ["--batch-mode", "--quiet", "--update-snapshots", "--strict-checksums"]
        options += ["-DoutputDirectory=jars", "-DincludeScope=runtime"]
        # Maven's own cache is in the account's home, which may differ from HOME or not exist.
        options += ["-Dmaven.repo.local=repository"]
        command = Command(
            [maven, *options, COPY_JARS],
            env={**JAVA_ENV, "JAVA_HOME": _property(java, "java.home")},
            cwd=project,
        )
        if not await children.succeeds("install-kafka", command):
            raise StackError(_explain(children.output("install-kafka")))
        (project / "jars").rename(jars)


def _explain(output: list[str]) -> str:
    """Report Maven's first error, which has the cause. The rest is advice on Maven's flags."""
    errors = [line.removeprefix("[ERROR]") for line in output if line.startswith("[ERROR]")]
    cause = "\n  ".join(errors[:1] or output).partition(" -> [Help")[0].strip()
    return (
        "Can't download Kafka with Maven. Check the network. Behind a proxy or a mirror, name it "
        f"in ~/.m2/settings.xml. The cause:\n  {cause}"
    )


def _major_version(java: str) -> int:
    major = _property(java, "java.specification.version").partition(".")[0]
    return int(major) if major.isdecimal() else 0


def _property(java: str | Path, name: str) -> str:
    try:
        shown = subprocess.run(
            [java, "-XshowSettings:properties", "-version"],
            env=os.environ | JAVA_ENV,
            capture_output=True,
            timeout=30,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    match = re.search(rf"^\s*{re.escape(name)} = (.*)$", os.fsdecode(shown.stderr), re.MULTILINE)
    return match[1] if match else ""
