import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT


def test_each_requirement_has_a_pin_that_meets_it_and_names_no_registry(pins):
    document = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = document["project"]["optional-dependencies"]
    wanted = [*document["project"]["dependencies"], *document["dependency-groups"]["test"]]
    wanted += [*extras["server"], *extras["transformers"], *extras["local"]]

    assert "://" not in (ROOT / "constraints.txt").read_text()
    for requirement in map(Requirement, wanted):
        if (name := canonicalize_name(requirement.name)) != "queue-service":
            assert name in pins and pins[name] in requirement.specifier, f"Run scripts/pin: {name}"
